/* Reads many spans in one call, each in one pass. scan.py defines the results, and kernel.py is the only caller.

   setup.py compiles this once as it is, and on x86-64 once more for AVX2. It needs GCC's or Clang's vector types.
   Never use -ffast-math: NaN and infinity must reach the sums. */

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int64_t i64;

#define INLINE static inline __attribute__((always_inline))
#define TEXT(token) #token
#define EXPANDED(macro) TEXT(macro)
#define ODD 0x9E3779B97F4A7C15u
#define SEGMENT_KEY 0xC2B2AE3D27D4EB4Fu

enum { SEGMENT = 1024, PROJECTIONS = 4, TABLE = 4096 };
enum { BATCH = 512 };                /* rows that are selected at a time */
enum { IN_FLOAT = 32 };              /* rows that are summed in float32 before their sum goes to a double */
enum { LINE = 64, PREFETCHED = 4096 }; /* bytes: of a cache line, and by which the prefetch leads */
enum { HASH = 1, PEAK = 2, SKETCH = 4, GATHER = 8, ASCENDING = 16 };
enum { FLOAT32, FLOAT64, FLOAT16, BFLOAT16, OTHER };

typedef struct { /* its first six words are plans.py's head */
    const char *values;
    i64 total; /* the index of the Total to which it adds */
    const i64 *ids;
    u64 *digests;
    i64 count, first;
    const i64 *columns;
    u64 seed;
    i64 flags, type, size; /* size: of a value, in bytes */
    i64 width, stride, limit, first_column;
    i64 share; /* -1: every row */
} Span;

typedef struct {
    u64 hash;
    u32 invalid, exact; /* exact: the sums keep the precision of float64 */
    double peak, sums[PROJECTIONS + 1]; /* the last is of the squares, and in the end its root */
} Total;

typedef struct {
    int count;
    const char *at[BATCH];
    i64 id[BATCH];
} Rows;

/* ---- Vectors ---- */

#ifdef __AVX2__
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
typedef u32 Words __attribute__((vector_size(4 * LANES)));
typedef int32_t Signed __attribute__((vector_size(4 * LANES)));
typedef u64 Longs __attribute__((vector_size(4 * LANES)));
typedef i64 SignedLongs __attribute__((vector_size(4 * LANES)));
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef float Weights __attribute__((vector_size(4 * PROJECTIONS)));
typedef double Sums __attribute__((vector_size(8 * PROJECTIONS)));

/* A tensor that was made from a buffer can have any alignment. */
#define LOAD(type, at) ({ type loaded; memcpy(&loaded, at, sizeof loaded); loaded; })

INLINE u32 load_word(const char *at, int size) {
    return size == 1 ? LOAD(u8, at) : size == 2 ? LOAD(u16, at) : LOAD(u32, at);
}

INLINE float half_to_float(u32 bits) {
    u32 exponent = bits & 0x7C00, wide = ((bits & 0x7FFF) << 13) + ((exponent == 0x7C00 ? 224 : 112 + !exponent) << 23);
    float magnitude = LOAD(float, &wide) - (exponent ? 0 : 0x1p-14f);
    return bits & 0x8000 ? -magnitude : magnitude;
}

INLINE float word_to_float(u32 bits, int type) {
    u32 wide = type == BFLOAT16 ? bits << 16 : bits;
    return type == FLOAT16 ? half_to_float(bits) : LOAD(float, &wide);
}

#ifdef __AVX2__
INLINE Words load_words(const char *at, int size) {
    if (size == 1) return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(LOAD(i64, at)));
    return size == 2 ? (Words)_mm256_cvtepu16_epi32(LOAD(__m128i, at)) : LOAD(Words, at);
}
INLINE Floats load_halves(const char *at) { return (Floats)_mm256_cvtph_ps(LOAD(__m128i, at)); }
INLINE Longs low_products(Longs a, Longs b) { return (Longs)_mm256_mul_epu32((__m256i)a, (__m256i)b); }
INLINE Words larger(Words a, Words b) { return (Words)_mm256_max_epu32((__m256i)a, (__m256i)b); }
#else
INLINE Words load_words(const char *at, int size) {
    if (size == 4) return LOAD(Words, at);
    return (Words){load_word(at, size), load_word(at + size, size), load_word(at + 2 * size, size),
                   load_word(at + 3 * size, size)};
}
INLINE Floats load_halves(const char *at) {
    Words bits = load_words(at, 2);
    return (Floats){half_to_float(bits[0]), half_to_float(bits[1]), half_to_float(bits[2]), half_to_float(bits[3])};
}
INLINE Longs low_products(Longs a, Longs b) {
#ifdef __x86_64__
    return (Longs)_mm_mul_epu32((__m128i)a, (__m128i)b);
#else
    return (a & 0xFFFFFFFF) * (b & 0xFFFFFFFF);
#endif
}
INLINE Words larger(Words a, Words b) { /* no sign bit is set */
    Words first = (Words)((Signed)a > (Signed)b);
    return (a & first) | (b & ~first);
}
#endif

INLINE Floats load_floats(const char *at, int type) {
    if (type == FLOAT16) return load_halves(at);
    return (Floats)(type == BFLOAT16 ? load_words(at, 2) << 16 : load_words(at, 4));
}

/* ---- Choosing rows ---- */

INLINE u64 mix(u64 value) {
    value = (value ^ value >> 32) * ODD;
    value = (value ^ value >> 32) * ODD;
    return value ^ value >> 32;
}

/* Fills `rows` from row `*next` on. Each id is loaded once, and no address is made from one that is out of range. */
static void select_rows(const Span *span, i64 *next, Rows *rows, Total *total) {
    const i64 *ids = span->ids, count = span->count, share = span->share, first = span->first;
    const i64 stride = span->stride * span->size;
    const int gather = span->flags & GATHER, ascending = span->flags & ASCENDING;
    const u64 limit = span->limit;
    i64 at = *next, previous = ids && at ? LOAD(i64, ids + at - 1) : -1;
    int held = 0, invalid = 0;
    if (!ids && share < 0) { /* the compiler vectorises this case */
        const char *row = span->values + at * stride;
        const int most = count - at < BATCH ? count - at : BATCH;
        for (; held < most; held++) rows->at[held] = row + held * stride, rows->id[held] = first + at + held;
        at += held;
    }
    for (; at < count && held < BATCH; at++) {
        i64 id = first + at;
        if (ids) {
            id = LOAD(i64, ids + at);
            invalid |= ascending && id <= previous;
            previous = id;
            if ((u64)id >= limit) {
                invalid = 1;
                continue;
            }
        }
        rows->at[held] = span->values + (gather ? id : at) * stride;
        rows->id[held] = id;
        held += (share < 0) | ((i64)((u64)id * ODD >> 60) == share);
    }
    *next = at;
    rows->count = held;
    total->invalid |= invalid;
}

/* The processor cannot foresee the next of some scattered rows. Returns how many rows ahead to prefetch. */
INLINE int lead_of(i64 bytes) { return bytes >= PREFETCHED ? 1 : PREFETCHED / (bytes < 2 * LINE ? 2 * LINE : bytes); }

INLINE void prefetch(const char *at, i64 bytes) {
    for (i64 offset = 0; offset < bytes && offset < PREFETCHED; offset += LINE) __builtin_prefetch(at + offset);
    __builtin_prefetch(at + bytes - 1);
}

/* ---- Hash and peak ---- */

static u32 multipliers[2 * SEGMENT + 1] __attribute__((aligned(LINE))); /* a load of odd ones reads one more */

void prepare(void) {
    for (int word = 0; word < 2 * SEGMENT; word++) multipliers[word] = mix(word + 1) >> 32 | 1;
}

/* Without its sign, a float's bits rise with its magnitude, and those of NaN are above those of infinity. */
static double magnitude(u64 bits, int type) {
    double value = type == FLOAT64 ? LOAD(double, &bits) : word_to_float(bits, type);
    return value == value ? value : __builtin_inf();
}

/* Its callers fix the last arguments, so that the compiler removes the loops and tests that they rule out. */
INLINE void hash_rows(const Span *span, const Rows *rows, Total *total, const int size, const int wants,
                      const i64 width) {
    const int step = size == 8 ? 4 : size, per_segment = SEGMENT * size / step; /* in words */
    const u32 unsigned_part = size == 2 ? 0x7FFF : 0x7FFFFFFF;
    const i64 bytes = width * size, words = bytes / step;
    const int scattered = span->flags & GATHER || span->share >= 0 || span->stride > span->width,
              lead = lead_of(bytes);
    u64 *const digests = span->digests;
    const u64 seed = span->seed;
    u64 hash = 0, peak = 0;
    Words peaks = {0};
    for (int row = 0; scattered && row < lead && row < rows->count; row++) prefetch(rows->at[row], bytes);
    for (int row = 0; row < rows->count; row++) {
        if (scattered && row + lead < rows->count) prefetch(rows->at[row + lead], bytes);
        u64 key = seed + (u64)rows->id[row] * ODD, digest = 0;
        for (i64 start = 0; start < words; start += per_segment, key += SEGMENT_KEY) {
            const char *at = rows->at[row] + start * step;
            const int length = words - start < per_segment ? words - start : per_segment;
            const int vectors = length / LANES * LANES;
            u64 sum = 0;
            for (int line = 0; !scattered && line < length * step; line += LINE) /* past the end, this does nothing */
                __builtin_prefetch((const char *)((uintptr_t)at + line + PREFETCHED));
            if (vectors) {
                Longs even = {0}, odd = {0};
#pragma GCC unroll 4
                for (int word = 0; word < vectors; word += LANES) {
                    Words bits = load_words(at + word * step, step);
                    if (wants & HASH) {
                        even += low_products((Longs)bits, LOAD(Longs, multipliers + word));
                        odd += low_products((Longs)bits >> 32, LOAD(Longs, multipliers + word + 1));
                    }
                    if (wants & PEAK && size == 8) {
                        SignedLongs ours = (SignedLongs)bits & INT64_MAX, above = ours > (SignedLongs)peaks;
                        peaks = (Words)((ours & above) | ((SignedLongs)peaks & ~above));
                    } else if (wants & PEAK) {
                        peaks = larger(peaks, bits & unsigned_part);
                    }
                }
                even += odd;
                for (int lane = 0; lane < LANES / 2; lane++) sum += even[lane];
            }
            for (int word = vectors; word < length; word++) {
                u64 bits = load_word(at + word * step, step);
                sum += bits * multipliers[word];
                bits = size == 8 ? LOAD(u64, at + word / 2 * 8) & INT64_MAX : bits & unsigned_part;
                if (wants & PEAK && bits > peak) peak = bits;
            }
            if (wants & HASH) digest += mix(key + sum);
        }
        hash += digest;
        if (digests) digests[rows->id[row] - span->first] = digest;
    }
    total->hash += hash;
    if (wants & span->flags & PEAK) {
        for (int lane = 0; lane < LANES; lane++) {
            u64 bits = size == 8 ? ((Longs)peaks)[lane / 2] : peaks[lane];
            peak = bits > peak ? bits : peak;
        }
        double value = magnitude(peak, span->type);
        total->peak = value > total->peak ? value : total->peak;
    }
}

static void hash(const Span *span, const Rows *rows, Total *total) {
#define WIDTH(width) case width: hash_rows(span, rows, total, 4, HASH | PEAK, width); return;
    if (span->size == 4) /* the usual widths of tables */
        switch (span->width) { WIDTH(1) WIDTH(4) WIDTH(8) WIDTH(16) WIDTH(32) WIDTH(64) WIDTH(128) }
#define CASE(size, wants) case 4 * size + (wants): hash_rows(span, rows, total, size, wants, span->width); break;
#define CASES(size) CASE(size, HASH) CASE(size, PEAK) CASE(size, HASH | PEAK)
    switch (4 * span->size + (span->flags & (HASH | PEAK))) { CASE(1, HASH) CASES(2) CASES(4) CASES(8) }
}

/* ---- Sketch ---- */

typedef struct { float low[TABLE][PROJECTIONS], high[TABLE][PROJECTIONS]; } Table; /* for rows, then for columns */

typedef struct {
    i64 start; /* the first of the span's columns that these belong to */
    Weights by_column[SEGMENT];
    float by_projection[PROJECTIONS][SEGMENT] __attribute__((aligned(LINE)));
} Columns;

INLINE Weights weights_of(const Table *table, i64 id) {
    const int low = id & (TABLE - 1), high = (id >> 12 ^ id >> 24) & (TABLE - 1);
    return LOAD(Weights, table->low[low]) * LOAD(Weights, table->high[high]);
}

static void weigh_columns(const Span *span, const Table *table, i64 start, int length, Columns *columns) {
    columns->start = start;
    for (int column = 0; column < length; column++) {
        i64 id = span->columns ? span->columns[start + column] : span->first_column + start + column;
        Weights weights = columns->by_column[column] = weights_of(table, id);
        for (int p = 0; p < PROJECTIONS; p++) columns->by_projection[p][column] = weights[p];
    }
}

INLINE void sketch_floats(const Rows *rows, const Table *table, const Columns *columns, int length, Total *total,
                          const int type) {
    const int size = type == FLOAT32 ? 4 : 2, bytes = length * size, lead = lead_of(bytes);
    const i64 offset = columns->start * size;
    for (int top = 0; top < rows->count; top += IN_FLOAT) {
        Floats sums[PROJECTIONS] = {{0}}, squares = {0};
        Weights rest = {0};
        float rest_squares = 0;
        for (int row = top; row < top + IN_FLOAT && row < rows->count; row++) {
            const char *at = rows->at[row] + offset;
            const char *ahead = rows->at[row + lead < rows->count ? row + lead : row] + offset;
            const Weights by_row = weights_of(table, rows->id[row]);
            int column = 0;
            if (length >= LANES) {
                Floats dots[PROJECTIONS] = {{0}}, own = {0};
                for (; column + LANES <= length; column += LANES) {
                    __builtin_prefetch(ahead + column * size);
                    Floats values = load_floats(at + column * size, type);
                    own += values * values;
                    for (int p = 0; p < PROJECTIONS; p++)
                        dots[p] += values * LOAD(Floats, columns->by_projection[p] + column);
                }
                squares += own;
                for (int p = 0; p < PROJECTIONS; p++) sums[p] += dots[p] * by_row[p];
            }
            for (; column < length; column++) {
                float value = word_to_float(load_word(at + column * size, size), type);
                rest += value * columns->by_column[column] * by_row;
                rest_squares += value * value;
            }
        }
        for (int p = 0; p <= PROJECTIONS; p++) {
            Floats lanes = p < PROJECTIONS ? sums[p] : squares;
            double sum = p < PROJECTIONS ? rest[p] : rest_squares;
            for (int lane = 0; length >= LANES && lane < LANES; lane++) sum += lanes[lane];
            total->sums[p] += sum;
        }
    }
}

static void sketch_doubles(const Rows *rows, const Table *table, const Columns *columns, int length, Total *total) {
    for (int row = 0; row < rows->count; row++) {
        const Weights by_row = weights_of(table, rows->id[row]);
        Sums dots = {0};
        double squares = 0;
        for (int column = 0; column < length; column++) {
            double value = LOAD(double, rows->at[row] + 8 * (columns->start + column));
            dots += value * __builtin_convertvector(columns->by_column[column], Sums);
            squares += value * value;
        }
        for (int p = 0; p < PROJECTIONS; p++) total->sums[p] += dots[p] * by_row[p];
        total->sums[PROJECTIONS] += squares;
    }
}

static void sketch(const Span *span, const Rows *rows, const Table *tables, Columns *columns, Total *total) {
#ifdef __x86_64__
    const unsigned control = _mm_getcsr(); /* the squares of tiny gradients are subnormal, and 7 times as slow */
    _mm_setcsr(control | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
#endif
    for (i64 start = 0; start < span->width; start += SEGMENT) {
        const int length = span->width - start < SEGMENT ? span->width - start : SEGMENT;
        if (columns->start != start) weigh_columns(span, tables + 1, start, length, columns);
        switch (span->type) {
        case FLOAT32: sketch_floats(rows, tables, columns, length, total, FLOAT32); break;
        case FLOAT16: sketch_floats(rows, tables, columns, length, total, FLOAT16); break;
        case BFLOAT16: sketch_floats(rows, tables, columns, length, total, BFLOAT16); break;
        case FLOAT64: sketch_doubles(rows, tables, columns, length, total); break;
        }
    }
#ifdef __x86_64__
    _mm_setcsr(control);
#endif
}

/* ---- Bags, whose results bags.py defines ---- */

enum { TERM = PROJECTIONS + 1, WIDE = 4 }; /* WIDE: doubles in a vector */
typedef double Doubles __attribute__((vector_size(8 * WIDE)));

/* Rows of doubles, padded with zeros to whole vectors: each projection's weights, a row, and two more factors. */
typedef struct {
    i64 padded;
    double *weights, *row, *left, *right;
} Projector;

static Projector new_projector(const Table *tables, i64 first_column, i64 width) {
    const i64 padded = (width / WIDE + 1) * WIDE;
    double *all = calloc((PROJECTIONS + 3) * padded, sizeof *all);
    if (!all) return (Projector){0};
    for (i64 column = 0; column < width; column++)
        for (int p = 0; p < PROJECTIONS; p++) all[p * padded + column] = weights_of(tables + 1, first_column + column)[p];
    double *row = all + PROJECTIONS * padded;
    return (Projector){padded, all, row, row + padded, row + 2 * padded};
}

/* The projections of `row`, then the dot product of `left` and `right`. */
INLINE void project(const Projector *with, i64 width, const double *left, const double *right, double *term) {
    Doubles sums[TERM] = {{0}};
    for (i64 at = 0; at < width; at += WIDE) {
        const Doubles values = LOAD(Doubles, with->row + at);
        for (int p = 0; p < PROJECTIONS; p++) sums[p] += values * LOAD(Doubles, with->weights + p * with->padded + at);
        sums[PROJECTIONS] += LOAD(Doubles, left + at) * LOAD(Doubles, right + at);
    }
    for (int p = 0; p < TERM; p++) term[p] = (sums[p][0] + sums[p][1]) + (sums[p][2] + sums[p][3]);
}

typedef struct { i64 used, id; double sums[TERM]; } RowSum;

INLINE RowSum *find_row(RowSum *slots, u64 size, i64 id) {
    u64 place = mix(id) & (size - 1);
    while (slots[place].used && slots[place].id != id) place = (place + 1) & (size - 1);
    return slots + place;
}

/* ---- What kernel.py calls, after `prepare` ---- */

/* Fills `totals`, which start as zeros, and rounds them as reads.py's `as_sketch` does. */
void scan(const char *spans, i64 count, const Table *tables, Total *totals, i64 readings) {
    Rows rows;
    Columns columns;
    for (i64 index = 0; index < count; index++) {
        const Span span = LOAD(Span, spans + index * sizeof span);
        Total *total = totals + span.total;
        total->hash += span.seed;
        total->exact |= span.type == FLOAT64;
        columns.start = -1;
        if (span.digests) memset(span.digests, 0, span.count * sizeof *span.digests);
        for (i64 next = 0; next < span.count;) {
            select_rows(&span, &next, &rows, total);
            if (span.width && span.flags & (HASH | PEAK)) hash(&span, &rows, total);
            if (rows.count && span.flags & SKETCH) sketch(&span, &rows, tables, &columns, total);
        }
    }
    for (Total *total = totals; total < totals + readings; total++) {
        total->sums[PROJECTIONS] = sqrt(total->sums[PROJECTIONS]);
        for (double *sum = total->sums; !total->exact && sum <= total->sums + PROJECTIONS; sum++)
            if (fabs(*sum) >= FLT_MIN && fabs(*sum) <= FLT_MAX) *sum = (float)*sum;
    }
}

/* How often the most frequent id occurs, and at least 1; or 0 if there is no memory to count. */
i64 most_repeats(const i64 *ids, i64 count) {
    u64 size = 2;
    while (size < 2 * (u64)count) size *= 2;
    struct { i64 id, repeats; } *seen = calloc(size, sizeof *seen);
    if (!seen) return 0;
    i64 most = 1;
    for (i64 at = 0; at < count; at++) {
        const i64 id = LOAD(i64, ids + at);
        u64 place = mix(id) & (size - 1);
        while (seen[place].repeats && seen[place].id != id) place = (place + 1) & (size - 1);
        seen[place].id = id;
        if (++seen[place].repeats > most) most = seen[place].repeats;
    }
    free(seen);
    return most;
}

/* The first of `length` rows whose digests differ and whose id, from `first` on, is not exempt; or -1.
   It overwrites the exempt rows of `after`. */
i64 first_changed_row(const u64 *before, u64 *after, i64 length, const i64 *exempt, i64 count, i64 first) {
    for (i64 at = 0; at < count; at++) {
        const u64 row = LOAD(u64, exempt + at) - first;
        if (row < (u64)length) after[row] = before[row];
    }
    for (i64 row = 0; row < length; row++)
        if (before[row] != after[row]) return row;
    return -1;
}

/* Writes `count` terms. The last of the `bags` takes all ids that are left. Returns 0 if there is no memory. */
int bag_terms(const char *gradient, i64 stride, i64 bags, i64 width, i64 first_column, const i64 *lengths, i64 mean,
              i64 count, const Table *tables, double *terms) {
    const Projector with = new_projector(tables, first_column, width);
    if (!with.weights) return 0;
    for (i64 bag = 0, at = 0; bag < bags && at < count; bag++) {
        const i64 length = lengths ? LOAD(i64, lengths + bag) : 1;
        double term[TERM], *restrict row = with.row;
        for (i64 column = 0; column < width; column++) row[column] = LOAD(float, gradient + 4 * (bag * stride + column));
        project(&with, width, row, row, term);
        term[PROJECTIONS] = sqrt(term[PROJECTIONS]);
        for (int p = 0; mean && length > 1 && p < TERM; p++) term[p] /= length;
        for (i64 left = bag == bags - 1 ? count : length; left > 0 && at < count; left--)
            memcpy(terms + TERM * at++, term, sizeof term);
    }
    free(with.weights);
    return 1;
}

void sketch_terms(const i64 *ids, const double *terms, i64 count, const Table *tables, double *sketch) {
    Sums sums = {0};
    double squares = 0, together = 0;
    for (i64 at = 0; at < count; at++, terms += TERM) {
        sums += LOAD(Sums, terms) * __builtin_convertvector(weights_of(tables, LOAD(i64, ids + at)), Sums);
        squares += terms[PROJECTIONS] * terms[PROJECTIONS];
    }
    for (int p = 0; p < PROJECTIONS; p++) together += sums[p] * sums[p] / PROJECTIONS;
    memcpy(sketch, &sums, sizeof sums);
    sketch[PROJECTIONS] = sqrt(squares >= together ? squares : together);
}

/* `height` if no sampled row is wrong, and -1 if there is no memory. A row has `divided` divisors: 0, 1 or `width`.
   `numbers` are the rate, and the bound's factor for the weights, its factor for the terms, and its floor. */
i64 first_wrong_row(const char *table, i64 stride, i64 height, i64 width, i64 first_column, const i64 *sample,
                    i64 sampled, const char *before, const char *divisors, i64 divided, const i64 *ids,
                    const double *terms, i64 count, const double *numbers, const Table *tables) {
    u64 size = 2;
    while (size < 2 * (u64)sampled) size *= 2;
    RowSum *slots = calloc(size, sizeof *slots), *slot;
    const Projector with = new_projector(tables, first_column, width);
    i64 first = slots && with.weights ? height : -1;
    for (i64 at = 0; first >= 0 && at < sampled; at++) {
        slot = find_row(slots, size, LOAD(i64, sample + at));
        slot->used = 1, slot->id = LOAD(i64, sample + at);
    }
    for (i64 at = 0; first >= 0 && at < count; at++)
        if ((slot = find_row(slots, size, LOAD(i64, ids + at)))->used)
            for (int p = 0; p < TERM; p++) slot->sums[p] += terms[TERM * at + p];
    for (i64 column = 0; first >= 0 && column < width; column++) with.right[column] = 1;
    const int lead = lead_of(4 * width);
    for (i64 at = 0; first >= 0 && at < sampled; at++) {
        const u64 id = LOAD(u64, sample + at), ahead = LOAD(u64, sample + (at + lead < sampled ? at + lead : at));
        if (ahead < (u64)height) prefetch(table + 4 * ahead * stride, 4 * width);
        if (id >= (u64)first) continue;
        const char *old = before + 4 * at * width, *new = table + 4 * id * stride;
        double got[TERM], *restrict moved = with.row, *restrict magnitudes = with.left, *restrict by = with.right;
        for (i64 column = 0; column < width; column++) {
            const double value = LOAD(float, new + 4 * column);
            moved[column] = LOAD(float, old + 4 * column) - value;
            magnitudes[column] = fabs(value) + FLT_MIN;
        }
        for (i64 column = 0; divided > 1 && column < width; column++)
            moved[column] *= by[column] = LOAD(float, divisors + 4 * (at * width + column));
        project(&with, width, magnitudes, by, got);
        const double scale = divided == 1 ? LOAD(float, divisors + 4 * at) : 1, *sums = find_row(slots, size, id)->sums;
        const double rounding = numbers[1] * got[PROJECTIONS] * scale + numbers[3];
        const double bound = rounding + numbers[2] * fabs(numbers[0] * sums[PROJECTIONS]);
        for (int p = 0; p < PROJECTIONS; p++)
            if (fabs(got[p] * scale - numbers[0] * sums[p]) > bound) first = id;
    }
    free(slots);
    free(with.weights);
    return first;
}

int can_run_avx2(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); /* every such processor has F16C too */
#else
    return 0;
#endif
}

const char *source_digest(void) { return EXPANDED(SOURCE_DIGEST); }
