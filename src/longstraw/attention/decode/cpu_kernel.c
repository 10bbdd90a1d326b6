// Full attention of one query in each row, over the prompts' pages and the row's own blocks, on a CPU.
//
// torch's kernels spend most of their time setting up matrix products when there are so few queries. This one visits a
// tile of keys while it is in the first-level cache, for every query that sees it, with a running softmax in fp32.
// It is compiled with WIDTH, the heads' width, and IS_BF16 defined. `cpu_kernel.py` describes the arguments.

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512F__
#define LANES 16
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#else
#define LANES 8
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14
#endif
#define VECTORS (WIDTH / LANES)  // in one head
#define TILE 64                  // keys
#define TOGETHER 4               // queries that share each load of a key or a value
#define STRIP (VECTORS % 4 == 0 && LANES == 16 ? 4 : VECTORS % 2 == 0 ? 2 : 1)  // vectors whose sums fit in registers
#define ROW_BYTES (WIDTH * (int)sizeof(Stored))
#define TASK 256                 // keys of a page that one thread takes at a time

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4)));
#if IS_BF16
typedef uint16_t Stored;
#else
typedef float Stored;
#endif

typedef struct {
    const Stored *keys, *values;  // [key heads, tokens, WIDTH]
    int64_t head_stride, tokens;
    const int64_t *places;  // [batch]: negative for a row that does not see this page
} Page;

// One query's attention so far. Until it has keys, its other fields mean nothing.
typedef struct {
    Floats sum[VECTORS];
    Floats weights;  // the sum of its lanes is the softmax's divisor
    float most;
    int has_keys;
} __attribute__((aligned(64))) Running;

static inline float widened(Stored number) {
#if IS_BF16
    return ((union { uint32_t bits; float value; }){.bits = (uint32_t)number << 16}).value;
#else
    return number;
#endif
}

// Returns a tile of `count` keys or values in fp32, padded with zeros. A whole tile in fp32 stays where it is.
static inline const Floats *tile_of(const Stored *source, int count, float *buffer) {
    if (!IS_BF16 && count == TILE) return (const Floats *)source;
    for (int i = 0; i < count * WIDTH; i++) buffer[i] = widened(source[i]);
    memset(buffer + count * WIDTH, 0, sizeof(float) * (TILE - count) * WIDTH);
    return (const Floats *)buffer;
}

// Returns the vector whose lane i is the sum of the lanes of parts[i].
static inline Floats sums_of(Floats *parts) {
    const Ints even = {EVEN};
#pragma GCC unroll 4
    for (int count = LANES / 2; count; count /= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < count; i++) {
            Floats a = parts[2 * i], b = parts[2 * i + 1];
            parts[i] = __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
        }
    }
    return parts[0];
}

static inline int any_of(Ints flags) {
    const Ints even = {EVEN};
#pragma GCC unroll 4
    for (int count = LANES / 2; count; count /= 2) {
        flags = __builtin_shuffle(flags, even) | __builtin_shuffle(flags, even + 1);
    }
    return flags[0];
}

// Returns e^x for x <= 0, as 2^n times a Taylor series of the remainder. Below e^-87 it is 0.
static inline Floats exp_of(Floats x) {
    Ints underflows = x < -87.0f;
    x = (Floats)((Ints)x & ~underflows);
    Ints n = __builtin_convertvector(x * 1.44269504f - 0.5f, Ints);
    Floats whole = __builtin_convertvector(n, Floats);
    Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
    Floats series = r * (1.0f / 5040) + 1.0f / 720;
    series = (((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1) * r + 1;
    return (Floats)((Ints)(series * (Floats)((n + 127) << 23)) & ~underflows);
}

// Computes the scores of TOGETHER queries for a tile of keys. Meanwhile it fetches a tile at `ahead` into the cache.
static inline void score(
    float scores[TOGETHER][TILE], const Floats *queries[TOGETHER], const Floats *keys, const char *ahead
) {
    enum { KEYS = LANES / TOGETHER };
    for (int first = 0; first < TILE; first += KEYS) {
        Floats parts[LANES] = {0};
        for (int at = 0; at < KEYS * ROW_BYTES; at += 64) __builtin_prefetch(ahead + first * ROW_BYTES + at, 0, 2);
#pragma GCC unroll 8
        for (int i = 0; i < VECTORS; i++) {
#pragma GCC unroll 16
            for (int pair = 0; pair < LANES; pair++) {
                parts[pair] += queries[pair / KEYS][i] * keys[(first + pair % KEYS) * VECTORS + i];
            }
        }
        Floats sums = sums_of(parts);
        for (int query = 0; query < TOGETHER; query++) {
            memcpy(&scores[query][first], (float *)&sums + query * KEYS, sizeof(float) * KEYS);
        }
    }
}

// Turns a query's first `count` scores into weights, on the scale of its running sum.
static inline void weigh(Running *running, float scores[TILE], int count) {
    for (int key = count; key < TILE; key++) scores[key] = -INFINITY;
    if (!running->has_keys) *running = (Running){.most = -INFINITY, .has_keys = 1};
    Floats *parts = (Floats *)scores, total = {0};
    Ints is_higher = {0};
    for (int i = 0; i < TILE / LANES; i++) is_higher |= parts[i] > running->most;
    if (any_of(is_higher)) {  // this soon becomes rare
        float most = running->most;
        for (int key = 0; key < TILE; key++) most = scores[key] > most ? scores[key] : most;
        float rescale = expf(running->most - most);
        for (int i = 0; i < VECTORS; i++) running->sum[i] *= rescale;
        running->weights *= rescale;
        running->most = most;
    }
    for (int i = 0; i < TILE / LANES; i++) total += parts[i] = exp_of(parts[i] - running->most);
    running->weights += total;
}

// Adds a tile's weighted values to the sums of the first `used` queries. Meanwhile it fetches `ahead` into the cache.
static inline void gather(
    Running *running[TOGETHER], int used, float weights[TOGETHER][TILE], const Floats *values, const char *ahead
) {
    for (int first = 0; first < VECTORS; first += STRIP) {
        Floats sums[TOGETHER][STRIP] = {0};
        for (int key = 0; key < TILE; key++) {
#pragma GCC unroll 4
            for (int i = 0; i < STRIP; i++) {
                __builtin_prefetch(ahead + (key * VECTORS + first + i) * LANES * sizeof(Stored), 0, 2);
#pragma GCC unroll 4
                for (int query = 0; query < TOGETHER; query++) {
                    sums[query][i] += weights[query][key] * values[key * VECTORS + first + i];
                }
            }
        }
        for (int query = 0; query < used; query++) {
            for (int i = 0; i < STRIP; i++) running[query]->sum[first + i] += sums[query][i];
        }
    }
}

// Visits `count` keys of one key head with the `seen_by` queries whose indices are in `indices`.
static void visit(
    Running *running, const float *queries, const int64_t *indices, int64_t seen_by, const Stored *keys,
    const Stored *values, int64_t count
) {
    float buffers[2][TILE * WIDTH] __attribute__((aligned(64))), scores[TOGETHER][TILE] __attribute__((aligned(64)));
    for (int64_t first = 0; first < count; first += TILE, keys += TILE * WIDTH, values += TILE * WIDTH) {
        int in_tile = count - first < TILE ? count - first : TILE;
        const Floats *key_tile = tile_of(keys, in_tile, buffers[0]), *value_tile = tile_of(values, in_tile, buffers[1]);
        for (int64_t done = 0; done < seen_by; done += TOGETHER) {
            int used = seen_by - done < TOGETHER ? seen_by - done : TOGETHER;
            const Floats *some_queries[TOGETHER];
            Running *some_running[TOGETHER];
            for (int query = 0; query < TOGETHER; query++) {
                int64_t index = indices[done + (query < used ? query : 0)];
                some_queries[query] = (const Floats *)(queries + index * WIDTH);
                some_running[query] = running + index;
            }
            score(scores, some_queries, key_tile, (const char *)(values + (done ? TILE * WIDTH : 0)));
            for (int query = 0; query < used; query++) weigh(some_running[query], scores[query], in_tile);
            gather(some_running, used, scores, value_tile, (const char *)(keys + TILE * WIDTH));
        }
    }
}

// Returns 0, or 1 if memory ran out.
int attend(
    const float *queries, int64_t batch, int64_t key_heads, int64_t group, const Stored *pool_keys,
    const Stored *pool_values, int64_t block_tokens, const int64_t *blocks, int64_t most_blocks, const int64_t *lengths,
    const Page *pages, int64_t page_count, int64_t threads, float *out, float *lse
) {
    int64_t heads = key_heads * group, total = batch * heads;
    Running *all = aligned_alloc(64, sizeof(Running) * total * threads);  // each thread has its own for every query
    if (!all) return 1;
#pragma omp parallel num_threads(threads)
    {
        int team = omp_get_num_threads();
        Running *running = all + total * omp_get_thread_num();
        int64_t indices[batch * group];
        for (int64_t query = 0; query < total; query++) running[query].has_keys = 0;

        for (const Page *page = pages; page < pages + page_count; page++) {
            int64_t tasks = (page->tokens + TASK - 1) / TASK;
#pragma omp for schedule(static) nowait
            for (int64_t task = 0; task < key_heads * tasks; task++) {
                int64_t head = task / tasks, first = task % tasks * TASK, seen_by = 0;
                for (int64_t row = 0; row < batch; row++) {
                    if (page->places[row] < 0) continue;
                    for (int64_t i = 0; i < group; i++) indices[seen_by++] = row * heads + head * group + i;
                }
                int64_t at = head * page->head_stride + first * WIDTH;
                int64_t count = page->tokens - first < TASK ? page->tokens - first : TASK;
                visit(running, queries, indices, seen_by, page->keys + at, page->values + at, count);
            }
        }

#pragma omp for schedule(static, 1)
        for (int64_t task = 0; task < batch * key_heads; task++) {
            int64_t row = task / key_heads, head = task % key_heads;
            for (int64_t i = 0; i < group; i++) indices[i] = task * group + i;
            for (int64_t first = 0; first <= lengths[row]; first += block_tokens) {
                int64_t block = blocks[row * most_blocks + first / block_tokens];
                int64_t at = (block * key_heads + head) * block_tokens * WIDTH, rest = lengths[row] + 1 - first;
                int64_t count = rest < block_tokens ? rest : block_tokens;
                if (block >= 0) visit(running, queries, indices, group, pool_keys + at, pool_values + at, count);
            }
        }

#pragma omp for schedule(static)
        for (int64_t query = 0; query < total; query++) {
            float most = -1e30f, weight = 0;
            for (Running *part = all + query; part < all + total * team; part += total) {
                if (part->has_keys && part->most > most) most = part->most;
            }
            Floats sum[VECTORS] = {0};
            for (Running *part = all + query; part < all + total * team; part += total) {
                if (!part->has_keys) continue;
                float share = expf(part->most - most);
                for (int lane = 0; lane < LANES; lane++) weight += share * part->weights[lane];
                for (int i = 0; i < VECTORS; i++) sum[i] += share * part->sum[i];
            }
            for (int i = 0; i < VECTORS; i++) ((Floats *)out)[query * VECTORS + i] = weight ? sum[i] / weight : sum[i];
            lse[query] = weight ? most + logf(weight) : most;
        }
    }
    free(all);
    return 0;
}
