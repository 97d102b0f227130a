// Paged attention on tensor cores, with an online softmax.
//
// A warp holds 16 query rows, a row being one query head of one token. The heads that share a KV head sit in
// neighbouring rows, so one read of a page serves them all. Each of a block's first four warps copies one page of keys
// and one of values at a time to shared memory. In a tile four or eight warps hold different rows and each reads all
// four pages. In a split four hold the same rows, each reads only its own page, and their results are merged at the end.
// plan/attention.rs says which work is which.
#include "tensor_core.cuh"

constexpr u32 WARPS = 4;
constexpr u32 MAX_TILE_WARPS = 8;
constexpr u32 WARP_ROWS = 16;
// Elements after each row in shared memory, which put the 8 rows of a matrix in different banks.
constexpr u32 PADDING = 8;

// The most elements of a value that a warp has registers for. A wider head is cut into slices, each with blocks of its
// own that score all the keys.
constexpr u32 MAX_VALUES = 256;

// [key | value, WARPS, PAGE, its width + PADDING]. attention.rs gives the size.
extern __shared__ __align__(16) u8 staging[];

// For each row of a tile: its layer's window, and as many keys again as it sees ahead. Wide heads leave no registers for them.
INLINE u32& tile_window(u32 half) {
  __shared__ u32 windows[MAX_TILE_WARPS * WARP_ROWS];
  // Read anew each time, or the compiler would keep the address in a register.
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return windows[thread / 4 * 2 + half];
}

// A lane's share of a warp's rows: parts of row lane / 4, and of the row 8 below it.
template <class T, u32 DIM>
struct Rows {
  // Wider queries would not fit in the registers beside the output, and are read through the L1 cache.
  static constexpr bool HOLDS_QUERY = DIM <= 128;
  static constexpr u32 VALUES = DIM < MAX_VALUES ? DIM : MAX_VALUES, SLICES = DIM / VALUES;
  static constexpr u32 KEY_BYTES = (DIM + PADDING) * sizeof(T), VALUE_BYTES = (VALUES + PADDING) * sizeof(T);

  // The block's place among those of its slice, and the slice's first element.
  static INLINE u32 block_index() { return blockIdx.x / SLICES; }
  static INLINE u32 first_value() { return blockIdx.x % SLICES * VALUES; }

  const T* queries;
  // Offsets in `queries`, which take half the registers of pointers.
  u32 query[2];
  u32 context_len[2];  // The keys up to the last that a row sees.
  u32 held_query[HOLDS_QUERY ? DIM / 16 : 1][4];
  float output[VALUES / 8][4] = {};
  // Finite, so that rows which saw no key merge with a weight of 0 and not NaN.
  float highest[2] = {-FLT_MAX, -FLT_MAX};
  float total[2] = {};

  INLINE void read_query(u32 (&fragment)[4], u32 step) const {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      fragment[i] = *reinterpret_cast<const u32*>(queries + query[i % 2] + step * 16 + i / 2 * 8 + threadIdx.x % 4 * 2);
    }
  }

  template <u32 PAGES>
  INLINE void score(float (&scores)[2 * PAGES][4], u32 keys) {
    const u32 lane = threadIdx.x % WARP;
    keys += (lane % 8 + lane / 16 * 8) * KEY_BYTES + lane / 8 % 2 * 16;
#pragma unroll
    for (u32 step = 0; step < DIM / 16; step++) {
      auto& fragment = held_query[HOLDS_QUERY ? step : 0];
      if constexpr (!HOLDS_QUERY) read_query(fragment, step);
#pragma unroll
      for (u32 page = 0; page < PAGES; page++) {
        u32 k[4];
        load_matrices(k, keys + page * PAGE * KEY_BYTES + step * 32);
        multiply_add<T>(scores[2 * page], fragment, k[0], k[1]);
        multiply_add<T>(scores[2 * page + 1], fragment, k[2], k[3]);
      }
    }
  }

  // Turns the scores of the keys from `start` into weights, and rescales what was summed before to match. The keys from
  // `end` on are another block's.
  template <u32 PAGES>
  INLINE void weigh(float (&scores)[2 * PAGES][4], u32 start, u32 end, float scale, u32 window) {
    const u32 nearest_end = min(end, min(context_len[0], context_len[1]));
    if (start + PAGES * PAGE > nearest_end || max(context_len[0], context_len[1]) - start > window) {
#pragma unroll
      for (u32 n = 0; n < 2 * PAGES; n++) {
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
          // The distance to a later key wraps around, past any window.
          const u32 key = start + n * 8 + threadIdx.x % 4 * 2 + i % 2;
          const u32 own_window = PAGES == WARPS ? tile_window(i / 2) : window;
          if (key >= end || context_len[i / 2] - 1 - key >= own_window) scores[n][i] = -INFINITY;
        }
      }
    }
#pragma unroll
    for (u32 row = 0; row < 2; row++) {
      float top = -INFINITY;
#pragma unroll
      for (u32 n = 0; n < 2 * PAGES; n++) top = fmaxf(top, fmaxf(scores[n][2 * row], scores[n][2 * row + 1]));
      top = fmaxf(highest[row], warp_reduce<4>(top, Max()) * scale);
      const float decay = fast_exp2(highest[row] - top);
      highest[row] = top;
      total[row] *= decay;
#pragma unroll
      for (u32 i = 2 * row; i < 2 * row + 2; i++) {
#pragma unroll
        for (u32 n = 0; n < 2 * PAGES; n++) total[row] += scores[n][i] = fast_exp2(scores[n][i] * scale - top);
#pragma unroll
        for (u32 n = 0; n < VALUES / 8; n++) output[n][i] *= decay;
      }
    }
  }

  template <u32 PAGES>
  INLINE void accumulate(const float (&weights)[2 * PAGES][4], u32 values) {
    const u32 lane = threadIdx.x % WARP;
    values += lane % 16 * VALUE_BYTES + lane / 16 * 16;
#pragma unroll
    for (u32 page = 0; page < PAGES; page++) {
      const auto &left = weights[2 * page], &right = weights[2 * page + 1];
      const u32 fragment[4] = {pack<T>(left[0], left[1]), pack<T>(left[2], left[3]), pack<T>(right[0], right[1]),
                               pack<T>(right[2], right[3])};
#pragma unroll
      for (u32 step = 0; step < VALUES / 16; step++) {
        u32 v[4];
        load_transposed(v, values + page * PAGE * VALUE_BYTES + step * 32);
        multiply_add<T>(output[2 * step], fragment, v[0], v[1]);
        multiply_add<T>(output[2 * step + 1], fragment, v[2], v[3]);
      }
    }
  }

  // Slots past the context hold anything, and a weight of 0 does not cancel a NaN, so they arrive as zeros.
  // These three take WIDTH elements of each token.
  template <u32 WIDTH>
  static INLINE void fetch_page(u32 to, const u8* page, int num_tokens) {
    constexpr u32 ROW_CHUNKS = WIDTH / 8, ROW_BYTES = (WIDTH + PADDING) * sizeof(T);
    if constexpr (WIDTH < DIM) page += first_value() * sizeof(T);
#pragma unroll
    for (u32 i = 0; i < PAGE * ROW_CHUNKS / WARP; i++) {
      const u32 chunk = i * WARP + threadIdx.x % WARP, token = chunk / ROW_CHUNKS;
      copy_async(to + token * ROW_BYTES + chunk % ROW_CHUNKS * 16, page + chunk * 16 + token * (DIM - WIDTH) * sizeof(T), int(token) < num_tokens);
    }
  }

  // A lane puts 16 bytes and their scale where their 16 floats will go, so it can widen them with no barrier.
  template <u32 WIDTH>
  static INLINE void fetch_bytes(u32 to, const u8* page, int num_tokens) {
    constexpr u32 ROW_CHUNKS = WIDTH / 16, ROW_BYTES = (WIDTH + PADDING) * sizeof(T);
    const u8* bytes = page + (WIDTH < DIM ? first_value() : 0);
#pragma unroll
    for (u32 i = 0; i < PAGE * ROW_CHUNKS / WARP; i++) {
      const u32 chunk = i * WARP + threadIdx.x % WARP, token = chunk / ROW_CHUNKS;
      const u32 place = to + token * ROW_BYTES + chunk % ROW_CHUNKS * 32;
      copy_async(place, bytes + chunk * 16 + token * (DIM - WIDTH), int(token) < num_tokens);
      copy_word_async(place + 16, page + PAGE * DIM + token * sizeof(float), int(token) < num_tokens);
    }
  }

  template <u32 WIDTH>
  static INLINE void widen_bytes(u8* page) {
    constexpr u32 ROW_CHUNKS = WIDTH / 16, ROW_BYTES = (WIDTH + PADDING) * sizeof(T);
#pragma unroll 1
    for (u32 chunk = threadIdx.x % WARP; chunk < PAGE * ROW_CHUNKS; chunk += WARP) {
      uint4* place = reinterpret_cast<uint4*>(page + chunk / ROW_CHUNKS * ROW_BYTES + chunk % ROW_CHUNKS * 32);
      const uint4 bytes = place[0];
      const float scale = __uint_as_float(place[1].x), offset = -(32768 + BYTE_ZERO) * scale;
      // Converting an integer is slow, so a byte is written into the float 32768, whose ones it becomes.
      const auto number = [&](u32 word, u32 byte) {
        return fmaf(__uint_as_float(__byte_perm(word, 0x47000000, 0x7404 | byte << 4)), scale, offset);
      };
      const auto pair = [&](u32 word, u32 byte) { return pack<T>(number(word, byte), number(word, byte + 1)); };
      place[0] = {pair(bytes.x, 0), pair(bytes.x, 2), pair(bytes.y, 0), pair(bytes.y, 2)};
      place[1] = {pair(bytes.z, 0), pair(bytes.z, 2), pair(bytes.w, 0), pair(bytes.w, 2)};
    }
  }

  // An offset in `staging`, of a page that is WIDTH wide.
  template <u32 WIDTH>
  struct Buffer {
    static constexpr u32 width = WIDTH;
    u32 offset;
  };

  // Attends to PAGES pages at each of the keys `start`, `start + stride` and so on, up to `end`. The next keys
  // arrive while the values are in use, and the next values while the keys are.
  //
  // With PAGES == WARPS the whole block calls this with the same range, and a warp that `is_idle` only copies.
  template <u32 PAGES>
  INLINE void attend(const Layer& layer, u32 table, u32 kv_head, u32 start, u32 stride, u32 end, bool is_idle) {
    constexpr bool SHARES_PAGES = PAGES == WARPS;
    const u32 warp = threadIdx.x / WARP;
    const Buffer<DIM> own_keys = {warp * PAGE * KEY_BYTES};
    const Buffer<VALUES> own_values = {WARPS * PAGE * KEY_BYTES + warp * PAGE * VALUE_BYTES};
    const u32 keys = shared_address(staging) + (SHARES_PAGES ? 0 : own_keys.offset);
    const u32 values = shared_address(staging) + (SHARES_PAGES ? WARPS * PAGE * KEY_BYTES : own_values.offset);
    const u32 own_offset = SHARES_PAGES ? warp * PAGE : 0;
    const bool copies = !SHARES_PAGES || warp < WARPS;

    const auto find_page = [&](u32 from) {
      return layer.key_page(from + own_offset < end ? layer.block_of(table, from + own_offset) : 0, kv_head);
    };
    const auto fetch = [&](auto to, const u8* page, u32 from) {
      constexpr u32 WIDTH = decltype(to)::width;
      if (copies && from < end) {
        if (layer.is_int8) fetch_bytes<WIDTH>(shared_address(staging) + to.offset, page, int(end - from - own_offset));
        else fetch_page<WIDTH>(shared_address(staging) + to.offset, page, int(end - from - own_offset));
      }
      commit_copies();
    };
    const auto widen = [&](auto arrived) {
      if (copies && layer.is_int8) widen_bytes<decltype(arrived)::width>(staging + arrived.offset);
    };
    // A lone warp waits only when it must, which keeps two pages in flight. A block waits for the other buffer as
    // it gives one up, which halves its barriers.
    const auto acquire = [&](auto buffer) {
      if constexpr (!SHARES_PAGES) await_copies<1>(), widen(buffer), __syncwarp();
    };
    const auto release = [&](auto other) {
      if constexpr (SHARES_PAGES) await_copies<0>(), widen(other), __syncthreads();
      else __syncwarp();
    };

    const u8* page = find_page(start);
    fetch(own_keys, page, start);
    fetch(own_values, page + layer.page_bytes, start);
    if constexpr (HOLDS_QUERY) {
#pragma unroll
      for (u32 step = 0; step < DIM / 16; step++) read_query(held_query[step], step);
    }
    if constexpr (SHARES_PAGES) await_copies<1>(), widen(own_keys), __syncthreads();

    for (; start < end; start += stride) {
      page = find_page(start + stride);
      float scores[2 * PAGES][4] = {};
      acquire(own_keys);
      if (!is_idle) score<PAGES>(scores, keys);
      release(own_values);
      fetch(own_keys, page, start + stride);
      if (!is_idle) {
        weigh<PAGES>(scores, start, end, layer.scale, layer.window);
        acquire(own_values);
        accumulate<PAGES>(scores, values);
      }
      release(own_keys);
      fetch(own_values, page + layer.page_bytes, start + stride);
    }
#pragma unroll
    for (u32 row = 0; row < 2; row++) total[row] = warp_reduce<4>(total[row], Sum());
  }

  // Writes this lane's part of one of its two rows: the weighted sum of values, and `highest` and `total`.
  INLINE void write_sums(u32 row, float* sums, float* weighing) const {
    float2* to = reinterpret_cast<float2*>(sums);
#pragma unroll
    for (u32 n = 0; n < VALUES / 8; n++) to[n * 4 + threadIdx.x % 4] = {output[n][2 * row], output[n][2 * row + 1]};
    if (threadIdx.x % 4 == 0 && weighing) *reinterpret_cast<float2*>(weighing) = {highest[row], total[row]};
  }
};

// Grid: (query heads * slices, tiles). A tile's tokens times a group's heads make up to `group` blocks of rows.
template <class T, u32 DIM>
INLINE void attend_tile(const Layer& layer, const Tile* tiles, const u32* members) {
  using Own = Rows<T, DIM>;
  Tile tile = tiles[blockIdx.y];
  const u32 group = layer.num_query / layer.num_kv, kv_head = Own::block_index() / group;
  const u32 block_rows = blockDim.x / WARP * WARP_ROWS;
  const u32 num_rows = tile.num_rows * group, block_row = Own::block_index() % group * block_rows;
  if (block_row >= num_rows) return;
  const u32 warp_row = block_row + threadIdx.x / WARP * WARP_ROWS, lane_row = warp_row + threadIdx.x % WARP / 4;
  // Spare rows repeat the last one.
  const auto token_of = [&](u32 row) { return members[tile.members + min(row, num_rows - 1) / group]; };
  const auto head_of = [&](u32 row) { return kv_head * group + row % group; };
  const auto offset_of = [&](u32 row) { return (token_of(row) * layer.num_query + head_of(row)) * DIM; };
  const auto context_len_of = [&](u32 row) { return layer.end_of(layer.rows[token_of(row)]); };
  const auto position_of = [&](u32 row) { return layer.rows[token_of(row)].position; };

  Own rows;
  rows.queries = static_cast<const T*>(layer.queries);
#pragma unroll
  for (u32 i = 0; i < 2; i++) {
    rows.query[i] = offset_of(lane_row + 8 * i);
    rows.context_len[i] = context_len_of(lane_row + 8 * i);
    if (threadIdx.x % 4 == 0) tile_window(i) = layer.window + rows.context_len[i] - 1 - position_of(lane_row + 8 * i);
  }
  const u32 start = max(tile.start, layer.first_key(position_of(block_row) + 1) / PAGE * PAGE);
  const u32 end = min(tile.end, context_len_of(block_row + block_rows - 1));
  rows.template attend<WARPS>(layer, tile.table, kv_head, start, WARPS * PAGE, end, warp_row >= num_rows);

  // Read again, since heads of 256 leave no register to keep it in.
  tile = tiles[blockIdx.y];
#pragma unroll
  for (u32 i = 0; i < 2; i++) {
    const u32 row = lane_row + 8 * i, lane = threadIdx.x % 4;
    if (row >= num_rows) continue;
    const u32 first_partial = layer.rows[token_of(row)].first_partial;
    if (first_partial == NONE) {
      u32* to = reinterpret_cast<u32*>(static_cast<T*>(layer.output) + offset_of(row) + Own::first_value());
      const float scale = layer.inverse_total(head_of(row), rows.highest[i], rows.total[i]);
#pragma unroll
      for (u32 n = 0; n < Own::VALUES / 8; n++) to[n * 4 + lane] = pack<T>(rows.output[n][2 * i] * scale, rows.output[n][2 * i + 1] * scale);
    } else {
      float* partial = layer.partial(first_partial + tile.partial, head_of(row));
      rows.write_sums(i, partial + Own::first_value(), Own::first_value() == 0 ? partial + DIM : nullptr);
    }
  }
}

// Grid: (kv heads * blocks of rows in a split * slices, splits). A context's splits take its pages in turn, four at a time.
template <class T, u32 DIM>
INLINE void attend_split(const Layer& layer, const Split* splits) {
  using Own = Rows<T, DIM>;
  constexpr u32 VALUES = Own::VALUES;
  const Split split = splits[blockIdx.y];
  const u32 group = layer.num_query / layer.num_kv, kv_head = Own::block_index() % layer.num_kv;
  const u32 block_row = Own::block_index() / layer.num_kv * WARP_ROWS;
  if (block_row >= split.num_rows * group) return;
  const u32 num_rows = min(split.num_rows * group - block_row, WARP_ROWS);
  const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const u32 first_context_len = split.context_len + 1 - split.num_rows;
  const auto token_of = [&](u32 row) { return (block_row + row) / group; };
  const auto head_of = [&](u32 row) { return kv_head * group + (block_row + row) % group; };
  const auto offset_of = [&](u32 row) { return ((split.row + token_of(row)) * layer.num_query + head_of(row)) * DIM; };

  Own rows;
  rows.queries = static_cast<const T*>(layer.queries);
#pragma unroll
  for (u32 i = 0; i < 2; i++) {
    const u32 row = min(lane / 4 + 8 * i, num_rows - 1);
    rows.query[i] = offset_of(row);
    rows.context_len[i] = first_context_len + token_of(row);
  }
  const u32 first_page = max(split.first_page, layer.first_key(first_context_len) / PAGE);
  const u32 start = (first_page + split.index * WARPS + warp) * PAGE;
  rows.template attend<1>(layer, split.table, kv_head, start, split.count * WARPS * PAGE,
                          split.context_len, false);

  // The warps' results fit the room of the pages, with `highest` and `total` in the padding.
  auto results = reinterpret_cast<float(*)[WARP_ROWS][VALUES + PADDING]>(staging);
  __syncthreads();
#pragma unroll
  for (u32 i = 0; i < 2; i++) {
    float* own = results[warp][lane / 4 + 8 * i];
    if (lane / 4 + 8 * i < num_rows) rows.write_sums(i, own, own + VALUES);
  }
  __syncthreads();

  for (u32 row = warp; row < num_rows; row += WARPS) {
    float highest = -FLT_MAX, total = 0, weights[WARPS];
#pragma unroll
    for (u32 w = 0; w < WARPS; w++) highest = fmaxf(highest, results[w][row][VALUES]);
#pragma unroll
    for (u32 w = 0; w < WARPS; w++) {
      weights[w] = fast_exp2(results[w][row][VALUES] - highest);
      total += weights[w] * results[w][row][VALUES + 1];
    }
    const float scale = split.context_len ? layer.inverse_total(head_of(row), highest, total) : 0;
    T* output = static_cast<T*>(layer.output) + offset_of(row);
    const u32 first_partial = layer.rows[split.row + token_of(row)].first_partial;
    float* partial = first_partial == NONE ? nullptr : layer.partial(first_partial + split.partial, head_of(row));
#pragma unroll
    for (u32 column = 0; column < VALUES; column += WARP) {
      float sum = 0;
#pragma unroll
      for (u32 w = 0; w < WARPS; w++) sum += weights[w] * results[w][row][column + lane];
      if (partial) partial[Own::first_value() + column + lane] = sum;
      else output[Own::first_value() + column + lane] = T(sum * scale);
    }
    if (partial && lane == 0 && Own::first_value() == 0) partial[DIM] = highest, partial[DIM + 1] = total;
  }
}

// Grid: (query heads, merged rows), with a thread for each element of a head.
template <class T>
INLINE void merge_partials(const Layer& layer, const u32* merges) {
  const u32 index = merges[blockIdx.y], dim = layer.dim;
  if (index == NONE) return;
  const Row row = layer.rows[index];
  float highest = -FLT_MAX, total = 0, sum = 0;
#pragma unroll 8
  for (u32 i = 0; i < row.num_partials; i++) {
    const float* partial = layer.partial(row.first_partial + i, blockIdx.x);
    const float top = fmaxf(highest, partial[dim]);
    const float decay = fast_exp2(highest - top), weight = fast_exp2(partial[dim] - top);
    highest = top;
    total = total * decay + weight * partial[dim + 1];
    sum = sum * decay + weight * partial[threadIdx.x];
  }
  static_cast<T*>(layer.output)[(u64(index) * layer.num_query + blockIdx.x) * dim + threadIdx.x] =
      T(sum * layer.inverse_total(blockIdx.x, highest, total));
}

#define HEAD_SIZE(T, DIM)                                                                                  \
  extern "C" __global__ void __launch_bounds__(MAX_TILE_WARPS * WARP)                                      \
      attend_tiles_##DIM##_##T(Layer layer, const Tile* tiles, const u32* members) {                       \
    attend_tile<T, DIM>(layer, tiles, members);                                                            \
  }                                                                                                        \
  extern "C" __global__ void __launch_bounds__(WARPS * WARP)                                               \
      attend_splits_##DIM##_##T(Layer layer, const Split* splits) {                                        \
    attend_split<T, DIM>(layer, splits);                                                                   \
  }

// A head size is a multiple of 32. attention.rs finds those listed here by their kernels' names, and backend.rs lists them.
#define ATTENTION(T)                                                                                       \
  HEAD_SIZE(T, 64) HEAD_SIZE(T, 96) HEAD_SIZE(T, 128) HEAD_SIZE(T, 256) HEAD_SIZE(T, 512)                  \
  extern "C" __global__ void merge_partials_##T(Layer layer, const u32* merges) { merge_partials<T>(layer, merges); }
ATTENTION(bf16)
ATTENTION(f16)
