// What every kernel on cooperative matrices has. A subgroup multiplies MATRIX_M by MATRIX_K by MATRIX_N at once.

#define FragmentA coopmat<OPERAND_TYPE, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define FragmentB coopmat<OPERAND_TYPE, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define ACCUMULATOR_OF(type) coopmat<type, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
#define Accumulator ACCUMULATOR_OF(ACCUMULATOR_TYPE)
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor

// For shared memory alone. `subgroupBarrier` orders buffers too, and so may wait for the prefetch of the next K step.
void subgroup_barrier() {
    controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
}
