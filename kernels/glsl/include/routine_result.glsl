// The result of a routine, which it may read back. A thread sees what others of its workgroup wrote after `publish`.

layout(buffer_reference, scalar, buffer_reference_align = 4) coherent buffer Results { float at[]; };

#define result(index) Results($buffer).at[index]

void publish() {
    memoryBarrierBuffer();
    barrier();
}
