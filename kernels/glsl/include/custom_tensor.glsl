#define $name_count $count
uint $name_size(uint axis) { return $sizes; }
#if $readable
$type $name(uint index) {
    return within(index, $name_count) ? decode_$dtype(load$bits($memory + index)) : $type(0);
}
#endif
