/* A convolution and the 2x2 max pooling behind it, for a stack of clients. See conv_pool.py.
 *
 * Defined at compile time: REAL; an image's H, W and C; O output channels; the window KH x KW;
 * the padding PH and PW. Arrays are dense:
 *   maps [batch][H][W][clients][C]          weight [clients][O][KH][KW][C]     bias [clients][O]
 *   pooled, winner [batch][windows][clients][O]
 */
#define NARROW (O <= 8)
#include "vectors.h"

typedef __typeof__(((vector){0} > (vector){0})[0]) corner_id; /* an integer as wide as a REAL */
typedef corner_id bits __attribute__((vector_size(VECTOR_BYTES)));
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))

enum {
    ROW = (W + 2 * PW) * C, /* of one padded image */
    IMAGE = (H + 2 * PH) * ROW + LANES, /* a patch's last vector may reach past the end */
    ACROSS = (W + 2 * PW - KW + 1) / 2,
    WINDOWS = (H + 2 * PH - KH + 1) / 2 * ACROSS,
    RUN = KW * C, /* one row of a patch */
    /* Forward keeps eight sums in registers: four corners of two windows, or of two vectors. */
    WIDE = O > LANES ? 2 : 1,
    SIDE_BY_SIDE = 2 / WIDE,
    BLOCK = WIDE * LANES,
    PADDED_O = ROUND_UP(O, BLOCK),
    /* Backward keeps ten vectors of a patch in registers. */
    PADDED_RUN = ROUND_UP(RUN, LANES),
    PATCH = KH * PADDED_RUN,
    PIECE = 10,
};

typedef struct { REAL factor; int offset; } Term;

static void *zeroed(size_t bytes) {
    void *room = aligned_alloc(LINE, bytes);
    return room ? memset(room, 0, bytes) : room;
}

/* Where in a padded image the patch of one corner of a pooling window begins. */
static inline long patch_at(long window, long corner) {
    return (window / ACROSS * 2 + corner / 2) * ROW + (window % ACROSS * 2 + corner % 2) * C;
}

static inline void take_image(REAL *image, const REAL *maps, long clients) {
    FOR(y, H) FOR(x, W)
        memcpy(image + (y + PH) * ROW + (x + PW) * C, maps + (y * W + x) * clients * C,
               C * sizeof(REAL));
}

static inline void put_image(REAL *maps, const REAL *image, long clients) {
    FOR(y, H) FOR(x, W)
        memcpy(maps + (y * W + x) * clients * C, image + (y + PH) * ROW + (x + PW) * C,
               C * sizeof(REAL));
}

/* As in PyTorch, the first of equal corners wins, and so does a NaN. */
static inline void pool(const vector corners[4], vector bias, long count, REAL *pooled,
                        corner_id *winner) {
    vector best = corners[0];
    bits chosen = {0};
    UNROLLED(corner, 4) {
        bits wins = (corners[corner] > best) | (corners[corner] != corners[corner]);
        best = (vector)((wins & (bits)corners[corner]) | (~wins & (bits)best));
        chosen = (wins & (corner_id)corner) | (~wins & chosen);
    }
    best += bias;
    memcpy(pooled, &best, count * sizeof(REAL));
    memcpy(winner, &chosen, count * sizeof(corner_id));
}

/* One image, and the `count` output channels of one block. */
INLINE void
forward_block(const REAL *image, const REAL *block, const REAL *bias, long count, long stride,
              REAL *pooled, corner_id *winner) {
    for (long first = 0; first < WINDOWS; first += SIDE_BY_SIDE) {
        long windows[2] = {first, first + 1 < WINDOWS ? first + 1 : first};
        vector sums[SIDE_BY_SIDE][WIDE][4] = {0};
        FOR(y, KH) FOR(i, RUN) {
            vector weights[WIDE];
            /* Without volatile, GCC loads them again for each corner. */
            UNROLLED(v, WIDE) weights[v] = ((volatile vector *)block)[(y * RUN + i) * WIDE + v];
            UNROLLED(s, SIDE_BY_SIDE) UNROLLED(corner, 4) {
                REAL value = image[patch_at(windows[s], 0) + patch_at(0, corner) + y * ROW + i];
                UNROLLED(v, WIDE) sums[s][v][corner] += value * weights[v];
            }
        }
        UNROLLED(s, SIDE_BY_SIDE) UNROLLED(v, WIDE) {
            long left = count - v * LANES, place = windows[s] * stride + v * LANES;
            if (left > 0)
                pool(sums[s][v], AT(bias + v * LANES), left < LANES ? left : LANES, pooled + place,
                     winner + place);
        }
    }
}

int forward(long batch, long clients, const REAL *maps, const REAL *weight, const REAL *bias,
            REAL *pooled, corner_id *winner) {
    struct {
        _Alignas(LINE) REAL image[IMAGE], blocks[PADDED_O * KH * RUN], bias[PADDED_O];
    } *own = zeroed(sizeof *own);
    if (!own) return 1;
    FOR(k, clients) {
        FOR(o, O) FOR(i, KH * RUN)
            own->blocks[(o / BLOCK * KH * RUN + i) * BLOCK + o % BLOCK] =
                weight[(k * O + o) * KH * RUN + i];
        if (bias) memcpy(own->bias, bias + k * O, O * sizeof(REAL));
        FOR(b, batch) {
            take_image(own->image, maps + (b * H * W * clients + k) * C, clients);
            long place = (b * WINDOWS * clients + k) * O, o = 0;
            for (; o + BLOCK <= O; o += BLOCK)
                forward_block(own->image, own->blocks + o * KH * RUN, own->bias + o, BLOCK,
                              clients * O, pooled + place + o, winner + place + o);
            if (O % BLOCK)
                forward_block(own->image, own->blocks + o * KH * RUN, own->bias + o, O % BLOCK,
                              clients * O, pooled + place + o, winner + place + o);
        }
    }
    free(own);
    return 0;
}

/* The patch at `to` gains factor x (the patch at `from` + offset) for each term. */
INLINE void
add_patches(REAL *to, long to_row, const REAL *from, long from_row, const Term *terms, long count) {
    enum { PER_ROW = PADDED_RUN / LANES, VECTORS = KH * PER_ROW };
#define PLACE(j, row) ((piece * PIECE + j) / PER_ROW * row + (piece * PIECE + j) % PER_ROW * LANES)
#define EACH_VECTOR(j) UNROLLED(j, PIECE) if (piece * PIECE + j < VECTORS)
    UNROLLED(piece, ROUND_UP(VECTORS, PIECE) / PIECE) {
        vector sums[PIECE] = {0};
        FOR(t, count) EACH_VECTOR(j)
            sums[j] += terms[t].factor * AT(from + terms[t].offset + PLACE(j, from_row));
        EACH_VECTOR(j) AT(to + PLACE(j, to_row)) += sums[j];
    }
}

/* Only a window's winner has a gradient, and behind a ReLU only about half of those. The terms
 * are collected without a branch, which could not be predicted. `of_maps` may be null. */
int backward(long batch, long clients, const REAL *maps, const REAL *weight,
             const corner_id *winner, const REAL *of_pooled, REAL *of_maps, REAL *of_weight) {
    struct {
        _Alignas(LINE) REAL image[IMAGE], of_image[IMAGE], weight[O * PATCH], of_weight[O * PATCH];
        Term by_window[WINDOWS], by_channel[4][O];
        int patches[WINDOWS][4];
    } *own = zeroed(sizeof *own);
    if (!own) return 1;
    FOR(window, WINDOWS) FOR(corner, 4) own->patches[window][corner] = patch_at(window, corner);
    FOR(k, clients) {
        memset(own->of_weight, 0, sizeof own->of_weight);
        FOR(row, O * KH)
            memcpy(own->weight + row * PADDED_RUN, weight + (k * O * KH + row) * RUN,
                   RUN * sizeof(REAL));
        FOR(b, batch) {
            long pixel = (b * H * W * clients + k) * C, first = (b * WINDOWS * clients + k) * O;
            take_image(own->image, maps + pixel, clients);
            FOR(o, O) {
                long count = 0;
                FOR(window, WINDOWS) {
                    long i = first + window * clients * O + o;
                    own->by_window[count] = (Term){of_pooled[i], own->patches[window][winner[i]]};
                    count += of_pooled[i] != 0;
                }
                add_patches(own->of_weight + o * PATCH, PADDED_RUN, own->image, ROW,
                            own->by_window, count);
            }
            if (!of_maps) continue;
            memset(own->of_image, 0, sizeof own->of_image);
            FOR(window, WINDOWS) {
                long counts[4] = {0};
                FOR(o, O) {
                    long i = first + window * clients * O + o;
                    own->by_channel[winner[i]][counts[winner[i]]] = (Term){of_pooled[i], o * PATCH};
                    counts[winner[i]] += of_pooled[i] != 0;
                }
                FOR(corner, 4) if (counts[corner])
                    add_patches(own->of_image + own->patches[window][corner], ROW, own->weight,
                                PADDED_RUN, own->by_channel[corner], counts[corner]);
            }
            put_image(of_maps + pixel, own->of_image, clients);
        }
        FOR(row, O * KH)
            memcpy(of_weight + (k * O * KH + row) * RUN, own->of_weight + row * PADDED_RUN,
                   RUN * sizeof(REAL));
    }
    free(own);
    return 0;
}
