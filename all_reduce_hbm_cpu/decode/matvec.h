// The product of a weight matrix with a few tokens.
//
// A *tile* is some rows of the matrix by some tokens, with one register of partial sums for each
// pair. A *pass* takes a tile's rows through one group of tokens, so only the first pass reads them
// from memory. One core reads memory much faster at several places than at one, so the rows are cut
// into as many *strips* as a tile has rows, and a tile takes one row of each strip.
#pragma once

#include "../simd/loops.h"

namespace arh {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kAhead = 2048;  // bytes that are on their way from memory, over all strips

template <class T>
struct Tag {
  using Format = T;
};

// Calls body(Tag<Format>{}) for a floating-point type of up to 32 bits.
template <class Body>
void with_format(Type type, const Body& body) {
  if (type == Type::bf16) return body(Tag<Bfloat>{});
  if (type == Type::f16) return body(Tag<Half>{});
  body(Tag<Plain<float>>{});
}

// bf16 as it lies in memory, for a CPU that multiplies pairs of them and adds them to an fp32.
// That takes half the instructions and half the cache. It reads denormals as zero, as torch's own
// matmul does there.
struct BfloatPairs {
  static constexpr size_t parts = 1, element_bytes = 2;
  Floats part[1];

  ARH_INLINE static BfloatPairs load(const char* from) { return {{load_vector<Floats>(from)}}; }
};

template <class Format>
ARH_INLINE Floats add_product(Floats weights, Floats x, Floats sums) {
#if ARH_VECTOR_BYTES == 64
  if constexpr (std::is_same_v<Format, BfloatPairs>) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
#endif
  return multiply_add(weights, x, sums);
}

// Calls body(the format of the operands, that of the result).
template <class Body>
void with_operands(Type type, const Body& body) {
  if constexpr (kBytes == 64)
    if (type == Type::bf16 && multiplies_pairs()) return body(Tag<BfloatPairs>{}, Tag<Bfloat>{});
  with_format(type, [&](auto tag) { body(tag, tag); });
}

constexpr size_t divide_up(size_t count, size_t by) { return (count + by - 1) / by; }
constexpr size_t passes_for(size_t tokens) { return divide_up(tokens, 4); }
constexpr size_t tile_tokens(size_t tokens) { return divide_up(tokens, passes_for(tokens)); }

template <class Format>
ARH_INLINE Format load_up_to(const char* from, size_t bytes) {
  return bytes >= kBytes ? Format::load(from) : load_some<Format, false>(from, bytes);
}

ARH_INLINE float sum_lanes(Floats values) {
  typedef float Four __attribute__((vector_size(16)));
  Four pieces[kLanes / 4];
  std::memcpy(pieces, &values, kBytes);
  for (size_t piece = 1; piece < kLanes / 4; ++piece) pieces[0] += pieces[piece];
  return (pieces[0][0] + pieces[0][2]) + (pieces[0][1] + pieces[0][3]);
}

// Widens the tokens to fp32, in the order in which the tiles read them. The last token is repeated
// to fill the last pass.
template <class Format>
ARH_TARGET void pack_tokens(const Matvec job) {
  const size_t bytes = job.width * Format::element_bytes, group = tile_tokens(job.tokens);
  char* to = job.packed;
  for (size_t first = 0; first < job.tokens; first += group)
    for (size_t at = 0; at < bytes; at += kBytes, to += Format::parts * group * kBytes)
      for (size_t t = 0; t < group; ++t) {
        const char* const token = job.x + std::min(first + t, job.tokens - 1) * bytes;
        const Format values = load_up_to<Format>(token + at, bytes - at);
        for (size_t p = 0; p < Format::parts; ++p)
          store_vector(to + (p * group + t) * kBytes, values.part[p]);
      }
}

void pack(const Matvec& job) {
  with_operands(job.type,
                [&](auto tag, auto) { pack_tokens<typename decltype(tag)::Format>(job); });
}

// Adds the products of one vector of each row. AVX2 has 16 registers: 12 for the sums, 3 for the
// tile's shorter side and 1 for the other. AVX-512 has room for 24 sums.
template <class Format, size_t rows, size_t tokens>
ARH_INLINE void add_products(const char* const* row, size_t at, const char* x,
                             Floats (&sums)[rows][tokens]) {
#pragma GCC unroll 2
  for (size_t p = 0; p < Format::parts; ++p, x += tokens * kBytes) {
    asm("" : "+r"(at));  // Else the compiler keeps the weights for the next part, and spills sums.
#pragma GCC unroll 24
    for (size_t i = 0; i < rows * tokens; ++i) {
      const size_t r = rows < tokens ? i % rows : i / tokens;
      const size_t t = rows < tokens ? i / rows : i % tokens;
      sums[r][t] = add_product<Format>(Format::load(row[r] + at).part[p],
                                       load_vector<Floats>(x + t * kBytes), sums[r][t]);
    }
  }
}

// One pass. Meanwhile it prefetches `pace` bytes per line that it reads, from `ahead` in each row.
template <class Format, size_t rows, size_t tokens>
ARH_INLINE void run_pass(const char* const* row, size_t bytes, const char* x, size_t ahead,
                         size_t pace, float* totals) {
  constexpr size_t step = Format::parts * tokens * kBytes;
  constexpr int locality = 0;  // Weights that pass by the caches leave Python's own data there.
  Floats sums[rows][tokens] = {};
  size_t at = 0;
  for (; at + kLine <= bytes; ahead += pace) {
#pragma GCC unroll 6
    for (size_t r = 0; r < rows; ++r) __builtin_prefetch(row[r] + ahead, 0, locality);
#pragma GCC unroll 4
    for (size_t v = 0; v < kLine / kBytes; ++v, at += kBytes, x += step)
      add_products<Format>(row, at, x, sums);
  }
  if (at < bytes) {
    char padded[rows][kLine] = {};
    const char* rest[rows];
    for (size_t r = 0; r < rows; ++r)
      rest[r] = static_cast<char*>(std::memcpy(padded[r], row[r] + at, bytes - at));
    for (size_t v = 0; v < bytes - at; v += kBytes, x += step)
      add_products<Format>(rest, v, x, sums);
  }
#pragma GCC unroll 24
  for (size_t i = 0; i < rows * tokens; ++i) totals[i] = sum_lanes(sums[i / tokens][i % tokens]);
}

// A strip that is short of rows repeats the last one.
template <class Format, class Result, size_t rows, size_t tokens>
ARH_TARGET void run_tiles(const Matvec job, size_t begin, size_t end) {
  constexpr size_t size = Format::element_bytes;
  const size_t bytes = job.width * size, stride = job.stride * size;
  const size_t strip = divide_up(end - begin, rows), passes = passes_for(job.tokens);
  const size_t pass_bytes = divide_up(bytes, kBytes) * Format::parts * tokens * kBytes;
  for (size_t first = begin; first < begin + strip; ++first) {
    size_t index[rows];
    const char* row[rows];
    for (size_t r = 0; r < rows; ++r) {
      index[r] = std::min(first + r * strip, end - 1);
      row[r] = job.matrix + index[r] * stride;
    }
    for (size_t pass = 0; pass < passes; ++pass) {
      // Several passes share the fetching of the next rows, so that memory is never idle.
      const size_t ahead = passes == 1 ? kAhead / rows : stride + pass * bytes / passes;
      float totals[32] = {};
      run_pass<Format, rows, tokens>(row, bytes, job.packed + pass * pass_bytes, ahead,
                                     kLine / passes, totals);
      for (size_t r = 0; job.bias && r < rows; ++r) {
        const float bias = load_some<Result, false>(job.bias + index[r] * size, size).part[0][0];
        for (size_t t = 0; t < tokens; ++t) totals[r * tokens + t] += bias;
      }
      char rounded[sizeof totals];
      for (size_t at = 0; at < rows * tokens * size; at += kBytes)
        load_weights<Result, true, true>(reinterpret_cast<char*>(totals), at, kBytes)
            .store(rounded + at);
      for (size_t t = 0; t < tokens && pass * tokens + t < job.tokens; ++t)
        for (size_t r = 0; r < rows; ++r)
          std::memcpy(job.out + ((pass * tokens + t) * job.rows + index[r]) * size,
                      rounded + (r * tokens + t) * size, size);
    }
  }
}

void matvec(const Matvec& job, size_t begin, size_t end) {
  constexpr bool roomy = kBytes == 64;
  with_operands(job.type, [&](auto operands, auto result) {
    using Format = typename decltype(operands)::Format;
    using Result = typename decltype(result)::Format;
    switch (tile_tokens(job.tokens)) {
      case 1: return run_tiles<Format, Result, 6, 1>(job, begin, end);
      case 2: return run_tiles<Format, Result, 6, 2>(job, begin, end);
      case 3: return run_tiles<Format, Result, roomy ? 6 : 4, 3>(job, begin, end);
      default: return run_tiles<Format, Result, roomy ? 6 : 3, 4>(job, begin, end);
    }
  });
}

}  // namespace
}  // namespace arh
