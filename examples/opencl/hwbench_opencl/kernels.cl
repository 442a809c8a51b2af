// Plain kernels for any strides. The build defines GROUP, and one of FLOAT16, BFLOAT16 and FLOAT32.

#if defined(FLOAT16)
typedef half Element;
float read_at(global const Element* data, long at) { return vload_half(at, data); }
void write_at(global Element* data, long at, float value) { vstore_half_rte(value, at, data); }
#elif defined(BFLOAT16)
typedef ushort Element;
float read_at(global const Element* data, long at) { return as_float((uint)data[at] << 16); }
void write_at(global Element* data, long at, float value) {
  // To nearest, ties to even. The carry could turn a NaN into something else.
  const uint word = as_uint(value);
  data[at] = isnan(value) ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
}
#else
typedef float Element;
float read_at(global const Element* data, long at) { return data[at]; }
void write_at(global Element* data, long at, float value) { data[at] = value; }
#endif

#define MATRIX(x) global Element* x, long x##_start, long x##_down, long x##_across
#define GET(x, row, col) read_at(x, x##_start + (row) * x##_down + (col) * x##_across)
#define SET(x, row, col, value) write_at(x, x##_start + (row) * x##_down + (col) * x##_across, value)
#define EACH_COLUMN(col) for (long col = get_local_id(0); col < cols; col += GROUP)

// Afterwards every work-item can read all the others' values.
void share(local float* parts, float value) {
  barrier(CLK_LOCAL_MEM_FENCE);
  parts[get_local_id(0)] = value;
  barrier(CLK_LOCAL_MEM_FENCE);
}

float group_sum(local float* parts, float value) {
  share(parts, value);
  float total = 0;
  for (int i = 0; i < GROUP; ++i) total += parts[i];
  return total;
}

// One work-group a row.
kernel void rms_norm(MATRIX(x), MATRIX(weight), MATRIX(y), global float* scales, long cols,
                     float eps) {
  local float parts[GROUP];
  const long row = get_group_id(0);
  float squares = 0;
  EACH_COLUMN(col) squares += GET(x, row, col) * GET(x, row, col);
  const float scale = rsqrt(group_sum(parts, squares) / cols + eps);
  EACH_COLUMN(col) SET(y, row, col, GET(x, row, col) * scale * GET(weight, 0, col));
  if (get_local_id(0) == 0) scales[row] = scale;
}

// With n = x·scale and g = grad_y·weight: grad_x = (g − n·mean(g·n))·scale. One work-group a row.
kernel void rms_norm_grad_x(MATRIX(x), MATRIX(weight), MATRIX(grad_y), MATRIX(grad_x),
                            global const float* scales, long cols) {
  local float parts[GROUP];
  const long row = get_group_id(0);
  const float scale = scales[row];
  float along = 0;
  EACH_COLUMN(col) along += GET(grad_y, row, col) * GET(weight, 0, col) * (GET(x, row, col) * scale);
  along = group_sum(parts, along) / cols;
  EACH_COLUMN(col) {
    const float g = GET(grad_y, row, col) * GET(weight, 0, col);
    SET(grad_x, row, col, (g - GET(x, row, col) * scale * along) * scale);
  }
}

// One work-item a column.
kernel void rms_norm_grad_weight(MATRIX(x), MATRIX(grad_y), MATRIX(grad_weight),
                                 global const float* scales, long rows, long cols) {
  const long col = get_global_id(0);
  if (col >= cols) return;
  float total = 0;
  for (long row = 0; row < rows; ++row)
    total += GET(grad_y, row, col) * (GET(x, row, col) * scales[row]);
  SET(grad_weight, 0, col, total);
}

// One work-group a row.
kernel void softmax(MATRIX(x), MATRIX(y), long cols) {
  local float parts[GROUP];
  const long row = get_group_id(0);
  float highest = -INFINITY, total = 0;
  EACH_COLUMN(col) highest = fmax(highest, GET(x, row, col));
  share(parts, highest);
  for (int i = 0; i < GROUP; ++i) highest = fmax(highest, parts[i]);
  EACH_COLUMN(col) total += exp(GET(x, row, col) - highest);
  total = group_sum(parts, total);
  EACH_COLUMN(col) SET(y, row, col, exp(GET(x, row, col) - highest) / total);
}

// The same without the row's maximum, so exp overflows above 88.
kernel void unshifted_softmax(MATRIX(x), MATRIX(y), long cols) {
  local float parts[GROUP];
  const long row = get_group_id(0);
  float total = 0;
  EACH_COLUMN(col) total += exp(GET(x, row, col));
  total = group_sum(parts, total);
  EACH_COLUMN(col) SET(y, row, col, exp(GET(x, row, col)) / total);
}

// grad_x = y·(grad_y − Σ y·grad_y). One work-group a row.
kernel void softmax_grad_x(MATRIX(y), MATRIX(grad_y), MATRIX(grad_x), long cols) {
  local float parts[GROUP];
  const long row = get_group_id(0);
  float along = 0;
  EACH_COLUMN(col) along += GET(y, row, col) * GET(grad_y, row, col);
  along = group_sum(parts, along);
  EACH_COLUMN(col) SET(grad_x, row, col, GET(y, row, col) * (GET(grad_y, row, col) - along));
}

// One work-item an element of c.
kernel void matmul(MATRIX(a), MATRIX(b), MATRIX(c), long m, long n, long k) {
  const long row = get_global_id(0) / n, col = get_global_id(0) % n;
  if (row >= m) return;
  float total = 0;
  for (long i = 0; i < k; ++i) total += GET(a, row, i) * GET(b, i, col);
  SET(c, row, col, total);
}

// The probes. Their stores never happen, but keep the work alive.

// Reads one 64-byte line a work-item.
kernel void read_all(global float16* ones) {
  if (any(ones[get_global_id(0)] < 0)) ones[0] = 0;
}

// 256 rounds of 4 × 16 multiply-adds a work-item, in four chains that do not wait for each other.
kernel void multiply_add(global float16* ones) {
  const float16 one = ones[get_local_id(0)];
  float16 a = one, b = 2 * one, c = 3 * one, d = 4 * one;
  for (int i = 0; i < 256; ++i) {
    a = a * one + one;
    b = b * one + one;
    c = c * one + one;
    d = d * one + one;
  }
  if (any(a + b + c + d < 0)) ones[0] = 0;
}
