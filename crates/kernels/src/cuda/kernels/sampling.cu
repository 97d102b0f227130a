// Draws tokens by the race that ../../sampling.rs defines, and finds their logprobs. A block makes one draw, without a
// sort, and adds floats in a fixed order, so a draw repeats.
#include "common.cuh"

constexpr u32 THREADS = 1024;

// These two mirror sampling.rs, which describes them.
struct Draw {
  u32 row, scratch_row, adjustments, num_adjustments, mask, mask_len, key_low, key_high, top_k;
  float sharpness, top_p, min_p;
};
struct Adjustment {
  u32 token;
  float penalty, bias;
};

INLINE u32 mix(u32 x) {
  x = (x ^ (x >> 16)) * 0x85ebca6b;
  x = (x ^ (x >> 13)) * 0xc2b2ae35;
  return x ^ (x >> 16);
}

INLINE float uniform(const Draw& draw, u32 token) {
  const u32 bits = mix(mix(token ^ draw.key_low) + draw.key_high);
  return fminf((float(int(bits >> 1)) + 0.5f) * 0x1p-31f, 0.99999994f);
}

// Maps floats to integers of the same order, and back. Adding 0 makes -0 the same as +0.
INLINE u32 to_rank(float x) {
  const u32 bits = __float_as_uint(__fadd_rn(x, 0.0f));
  return bits >> 31 ? ~bits : bits | 0x80000000;
}
INLINE float from_rank(u32 rank) { return __uint_as_float(rank >> 31 ? rank & 0x7fffffff : ~rank); }

// The token with the block's highest merit, the lowest among equals. A thread without one offers NONE.
INLINE u32 best_token(u32 token, float merit) {
  return ~u32(block_reduce(token == NONE ? 0 : u64(to_rank(merit)) << 32 | ~token, Max(), u64(0)));
}

struct Logits {
  const float* at;
  u32 len;

  // Visits this thread's tokens whose logit is at least `floor`, which a NaN never is, in ascending order.
  template <class Visit>
  INLINE void from(float floor, Visit visit) const {
    // A draw has one multiprocessor to itself, so only loads in flight together hide their latency.
    constexpr u32 LOADS = 8;
    for (u32 first = threadIdx.x; first < len; first += LOADS * THREADS) {
      float logits[LOADS];
#pragma unroll
      for (u32 i = 0; i < LOADS; i++) logits[i] = first + i * THREADS < len ? at[first + i * THREADS] : NAN;
#pragma unroll
      for (u32 i = 0; i < LOADS; i++) {
        if (logits[i] >= floor) visit(first + i * THREADS, logits[i]);
      }
    }
  }

  // The k-th highest logit of those from `floor`, or `floor` if there are fewer. Each pass fixes 8 bits of it.
  INLINE float kth_highest(u32 k, float floor) const {
    constexpr u32 BINS = 256, LANE_BINS = BINS / WARP;
    __shared__ u32 counts[BINS];
    const u32 lane = threadIdx.x % WARP;
    u32 prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
      __syncthreads();
      if (threadIdx.x < BINS) counts[threadIdx.x] = 0;
      __syncthreads();
      from(floor, [&](u32, float logit) {
        const u32 bin = (to_rank(logit) ^ prefix) >> shift;
        if (bin < BINS) atomicAdd(&counts[BINS - 1 - bin], 1);
      });
      __syncthreads();
      // Every warp finds the bin for itself: first the lane whose bins hold the k-th, then the bin among those.
      u32 own = 0;
      for (u32 i = 0; i < LANE_BINS; i++) own += counts[lane * LANE_BINS + i];
      u32 running = own;
      for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u32 before = __shfl_up_sync(ALL_LANES, running, distance);
        if (lane >= distance) running += before;
      }
      const u32 reached = __ballot_sync(ALL_LANES, running >= k);
      if (!reached) return floor;
      const u32 holder = __ffs(reached) - 1;
      k -= __shfl_sync(ALL_LANES, running - own, holder);
      u32 bin = holder * LANE_BINS;
      while (counts[bin] < k) k -= counts[bin++];
      prefix |= (BINS - 1 - bin) << shift;
    }
    return from_rank(prefix);
  }
};

// Copies a row with the draw's mask and adjustments applied.
INLINE void edit(const Draw& draw, const u32* words, const float* row, float* edited, u32 num_tokens) {
  const auto is_allowed = [&](u32 token) {
    return draw.mask == NONE || (token / 32 < draw.mask_len && words[draw.mask + token / 32] >> token % 32 & 1);
  };
#pragma unroll 8
  for (u32 token = threadIdx.x; token < num_tokens; token += THREADS) {
    const float logit = __ldg(row + token);
    edited[token] = is_allowed(token) ? logit : -INFINITY;
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < draw.num_adjustments; i += THREADS) {
    const Adjustment change = reinterpret_cast<const Adjustment*>(words + draw.adjustments)[i];
    if (change.token >= num_tokens || !is_allowed(change.token)) continue;
    // Rounded step by step, as on the CPU, so that the same logits tie.
    const float logit = row[change.token];
    const float penalised = logit > 0 ? __fdiv_rn(logit, change.penalty) : __fmul_rn(logit, change.penalty);
    edited[change.token] = __fadd_rn(penalised, change.bias);
  }
  __syncthreads();
}

INLINE u32 draw_token(const Draw& draw, const Logits& logits) {
  float floor = -FLT_MAX, own_highest = -INFINITY;
  u32 own_likeliest = NONE;
  logits.from(floor, [&](u32 token, float logit) {
    if (logit > own_highest) own_highest = logit, own_likeliest = token;
  });
  const u32 likeliest = best_token(own_likeliest, own_highest);
  if (likeliest == NONE) return NONE;
  const float highest = logits.at[likeliest];
  if (draw.sharpness == INFINITY || highest == INFINITY) return likeliest;

  if (draw.top_k != 0) {
    // The threads' own highest are THREADS logits, so the lowest of them spares most tokens the atomics.
    if (draw.top_k <= THREADS) floor = fmaxf(floor, block_reduce(own_highest, Min(), INFINITY));
    floor = logits.kth_highest(draw.top_k, floor);
  }
  const auto weight_of = [&](float logit) { return fast_exp2((logit - highest) * draw.sharpness); };
  const auto weight_from = [&](float lowest) {
    float sum = 0;
    logits.from(lowest, [&](u32, float logit) { sum += weight_of(logit); });
    return block_reduce(sum, Sum(), 0.0f);
  };
  const float nucleus = draw.top_p < 1 ? draw.top_p * weight_from(floor) : INFINITY;

  // The nucleus is never listed. If the winner lies outside it, so does every token that is no likelier, and the race
  // is run again without those. The first winner is inside with probability top_p, and each rerun halves the field's
  // weight on average.
  while (true) {
    float earliest = INFINITY;
    u32 own_winner = NONE;
    logits.from(floor, [&](u32 token, float logit) {
      const float weight = weight_of(logit), u = uniform(draw, token);
      // -ln(1 - u) exceeds u, so most tokens lose without a logarithm.
      if (weight < draw.min_p || !(u < earliest * weight)) return;
      const float time = -log1pf(-u) / weight;
      if (time < earliest) earliest = time, own_winner = token;
    });
    const u32 winner = best_token(own_winner, -earliest);
    if (winner == NONE || nucleus == INFINITY || logits.at[winner] == highest) return winner;
    floor = from_rank(to_rank(logits.at[winner]) + 1);
    if (weight_from(floor) < nucleus) return winner;
  }
}

// `words` starts with a Draw for each block.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sample_f32(const float* rows, u32 stride, u32 num_tokens, const u32* words, float* scratch, u32* tokens) {
  const Draw draw = reinterpret_cast<const Draw*>(words)[blockIdx.x];
  const float* row = rows + u64(draw.row) * stride;
  if (draw.scratch_row != NONE) {
    float* edited = scratch + u64(draw.scratch_row) * num_tokens;
    edit(draw, words, row, edited, num_tokens);
    row = edited;
  }
  const u32 token = draw_token(draw, {row, num_tokens});
  if (threadIdx.x == 0) tokens[blockIdx.x] = token;
}

// Mirrors sampling.rs.
struct Query {
  u32 row, token, draw, num_top, num_tokens, result;
};

// A block answers one query. `results` starts with the draws' tokens.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    logprobs_f32(const float* rows, u32 width, const Query* queries, u32* results) {
  const Query query = queries[blockIdx.x];
  const float* row = rows + u64(query.row) * width;
  float highest = -INFINITY, total = 0;
  Logits{row, width}.from(-INFINITY, [&](u32, float logit) { highest = fmaxf(highest, logit); });
  highest = block_reduce(highest, Max(), -INFINITY);
  // Not through `from`, which would hide a NaN.
#pragma unroll 8
  for (u32 token = threadIdx.x; token < width; token += THREADS) total += __expf(__ldg(row + token) - highest);
  const float log_total = logf(block_reduce(total, Sum(), 0.0f));
  const auto logprob_of = [&](u32 token) { return __float_as_uint(token == NONE ? NAN : row[token] - highest - log_total); };
  u32* result = results + query.result;
  if (threadIdx.x == 0) result[0] = logprob_of(query.draw == NONE ? query.token : results[query.draw]);

  // Each thread offers its likeliest token that is not listed yet, so only a winner has to look again.
  float offered_logit = INFINITY;
  u32 offered = NONE, winner = NONE;
  for (u32 place = 0; place < query.num_top; place++) {
    if (place == 0 || (offered == winner && winner != NONE)) {
      const float listed_logit = offered_logit;
      offered = NONE;
      Logits{row, query.num_tokens}.from(-INFINITY, [&](u32 token, float logit) {
        const bool is_listed = place > 0 && (logit > listed_logit || (logit == listed_logit && token <= winner));
        if (!is_listed && (offered == NONE || logit > offered_logit)) offered = token, offered_logit = logit;
      });
    }
    winner = best_token(offered, offered_logit);
    if (threadIdx.x == 0) result[1 + 2 * place] = winner, result[2 + 2 * place] = logprob_of(winner);
  }
}

// Fills in the tokens of a step that was packed before they were drawn. `pairs` holds a row, then the index of its draw.
extern "C" __global__ void feed_drawn_u32(const u32* pairs, u32 num_pairs, const u32* drawn, u32* tokens) {
  for (u32 i = threadIdx.x; i < num_pairs; i += blockDim.x) {
    const u32 token = drawn[pairs[2 * i + 1]];
    tokens[pairs[2 * i]] = token == NONE ? 0 : token;
  }
}
