// What the routines of attention are told of their tensors.

namespace sf {

// sizes: the five below; the number of axes of heads, and their lengths; then for each tensor, its
// strides along those axes and its last two.
struct Attention {
  const i64* const sizes;
  const float scale;
  const i64 queries = sizes[0], keys = sizes[1], depth = sizes[2], value_depth = sizes[3];
  const i64 diagonal = sizes[4];  // query n sees the keys up to n + diagonal
  const i64 axes = sizes[5];

  SF_INLINE i64 heads() const {
    i64 count = 1;
    for (i64 axis = 0; axis < axes; ++axis) count *= sizes[6 + axis];
    return count;
  }

  template <class T> SF_INLINE MatrixOf<T> of_head(i64 head, int tensor, const T* data) const {
    const i64* strides = sizes + 6 + axes + tensor * (axes + 2);
    for (i64 axis = axes - 1; axis >= 0; head /= sizes[6 + axis--]) {
      data += head % sizes[6 + axis] * strides[axis];
    }
    return {data, strides[axes], strides[axes + 1]};
  }
};

}  // namespace sf
