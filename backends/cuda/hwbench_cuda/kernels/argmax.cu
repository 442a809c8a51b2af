// argmax, in one launch. A cluster of blocks takes each row.
#include "logits.cuh"

ROW_KERNEL __launch_bounds__(THREADS, 1024 / THREADS)
argmax(const Element* __restrict__ rows, long long* __restrict__ tokens, long long stride,
       long long vocab) {
  __shared__ RowReduce::Shared reduce_storage;
  Logits logits{rows + row_index() * stride, int(vocab)};
  RowReduce reduce(reduce_storage);
  // Only the best pack is searched for its token.
  Pack best_pack{};
  unsigned best_key = 0;
  int best_at = 0;
  logits.pass([&](const Pack& pack, int at) {
    const unsigned key = key_of(largest(pack));
    if (key > best_key) best_key = key, best_pack = pack, best_at = at;
  });
  int token = best_at;
#pragma unroll
  for (int i = VECTOR - 1; i >= 0; --i)
    if (key_of(best_pack[i]) == best_key) token = best_at + i;
  const KeyIndex best = reduce.over_row({key_index_of(best_key, token)}).best;
  if (thread_in_row() == 0) tokens[row_index()] = index_of(best);
}
