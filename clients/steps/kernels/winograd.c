/* A 3×3 convolution of stride 1 and padding 1, by Winograd's F(4×4, 3×3).
 *
 * A 4×4 tile of the output is Aᵀ [Σ_c (G w Gᵀ) ⊙ (Bᵀ x B)] A, where x is the 6×6 tile of the
 * input around it (Lavin and Gray 2015, arXiv 1509.09308): 36 products in place of 144. The sum
 * over channels is one matrix product for each of the 36 positions.
 *
 * Defined at compile time: REAL, and SIDE, which divides the numbers of inputs and outputs.
 * Arrays are dense:
 *   maps [batch][height][width][clients][channels]     weight [clients][outputs][3][3][inputs]
 */
#include "vectors.h"

/* A product keeps ROWS × COLUMNS vectors of sums in registers, of which AVX-512 has more. */
enum { ROWS = 4, COLUMNS = VECTOR_BYTES == 64 ? 4 : 2 };

/* The spare row keeps the 36 matrices from falling into the same sets of the cache. */
typedef REAL Block[36][SIDE + 1][SIDE];
typedef REAL Taps[9][SIDE][SIDE];

typedef struct { long batch, height, width, clients; } Shape;
typedef struct { long image, top, left; } Tile;
typedef struct { int columns; REAL at[6][6]; } Matrix; /* Of six rows. */

static const Matrix A = {4, {
    {1, 0, 0, 0}, {1, 1, 1, 1}, {1, -1, 1, -1}, {1, 2, 4, 8}, {1, -2, 4, -8}, {0, 0, 0, 1},
}};
static const Matrix B = {6, {
    {4, 0, 0, 0, 0, 0}, {0, -4, 4, -2, 2, 4}, {-5, -4, -4, -1, -1, 0},
    {0, 1, -1, 2, -2, -5}, {1, 1, 1, 1, 1, 0}, {0, 0, 0, 0, 0, 1},
}};
static const Matrix G = {3, {
    {1. / 4, 0, 0}, {-1. / 6, -1. / 6, -1. / 6}, {-1. / 6, 1. / 6, -1. / 6},
    {1. / 24, 1. / 12, 1. / 6}, {1. / 24, -1. / 12, 1. / 6}, {0, 0, 1},
}};
enum Turn { PLAIN, TRANSPOSED };

/* (M · in)ᵀ, with Mᵀ for M if so turned. Once it is unrolled, the zeros of M cost nothing. */
INLINE void half_transform(const Matrix *m, enum Turn turn, int width, vector *in, vector *out) {
    int from = turn ? 6 : m->columns, to = turn ? m->columns : 6;
    UNROLLED(j, width) UNROLLED(i, to) {
        vector sum = -(vector){0}; /* Unlike +0, the compiler may drop it. */
        UNROLLED(k, from) {
            REAL factor = turn ? m->at[k][i] : m->at[i][k];
            if (factor != 0) sum += factor * in[k * width + j];
        }
        out[j * to + i] = sum;
    }
}

/* square ← M · square · Mᵀ, or Mᵀ · square · M. */
INLINE void transform(const Matrix *m, enum Turn turn, vector square[36]) {
    vector half[36];
    half_transform(m, turn, turn ? 6 : m->columns, square, half);
    half_transform(m, turn, turn ? m->columns : 6, half, square);
}

/* out (+)= a · b at each position, or aᵀ · b. Rows are rounded up to a multiple of ROWS. */
INLINE void multiply(Block a, enum Turn turn, Block b, long rows, long depth, int add, Block out) {
    FOR(p, 36)
        for (long row = 0; row < rows; row += ROWS)
            for (int column = 0; column < SIDE; column += COLUMNS * LANES) {
                vector sums[ROWS][COLUMNS];
                UNROLLED(i, ROWS) UNROLLED(j, COLUMNS)
                    sums[i][j] = add ? AT(&out[p][row + i][column + j * LANES]) : (vector){0};
                FOR(k, depth)
                    UNROLLED(i, ROWS) UNROLLED(j, COLUMNS)
                        sums[i][j] += (turn ? a[p][k][row + i] : a[p][row + i][k])
                                      * AT(&b[p][k][column + j * LANES]);
                UNROLLED(i, ROWS) UNROLLED(j, COLUMNS)
                    AT(&out[p][row + i][column + j * LANES]) = sums[i][j];
            }
}

static long tiles_along(long length) { return (length + 3) / 4; }

/* The next tiles from number `first` on, at most SIDE. Returns how many there are. */
static long list_tiles(Shape s, long first, Tile tiles[SIDE]) {
    long across = tiles_along(s.width), each = across * tiles_along(s.height), count = 0;
    for (long t = first; t < s.batch * each && count < SIDE; t++)
        tiles[count++] = (Tile){t / each, t % each / across * 4, t % across * 4};
    return count;
}

/* The index of the pixel at that place of a tile, or −1 outside the image. */
INLINE long pixel(Shape s, Tile tile, int down, int right) {
    long y = tile.top + down, x = tile.left + right;
    int inside = y >= 0 && y < s.height && x >= 0 && x < s.width;
    return inside ? ((tile.image * s.height + y) * s.width + x) * s.clients : -1;
}

/* One client's tiles, transformed: a block of tiles × channels for every SIDE channels. */
INLINE void read_tiles(const Matrix *m, enum Turn turn, Shape s, const Tile *tiles, long count,
                       const REAL *maps, long channels, Block *out) {
    int size = m->columns, margin = (size - 4) / 2;
    FOR(t, count)
        for (long c = 0; c < channels; c += LANES) {
            vector square[36];
            UNROLLED(p, size * size) {
                long at = pixel(s, tiles[t], p / size - margin, p % size - margin);
                square[p] = at < 0 ? (vector){0} : AT(&maps[at * channels + c]);
            }
            transform(m, turn, square);
            UNROLLED(p, 36) AT(&out[c / SIDE][p][t][c % SIDE]) = square[p];
        }
}

static void write_tiles(Block sums, Shape s, const Tile *tiles, long count, REAL *maps,
                        long channels) {
    FOR(t, count)
        for (int c = 0; c < SIDE; c += LANES) {
            vector square[36];
            UNROLLED(p, 36) square[p] = AT(&sums[p][t][c]);
            transform(&A, TRANSPOSED, square);
            UNROLLED(p, 16) {
                long at = pixel(s, tiles[t], p / 4, p % 4);
                if (at >= 0) AT(&maps[at * channels + c]) = square[p];
            }
        }
}

/* SIDE × SIDE filters as inputs × outputs. `weight` has rows of `length`, one for each tap. */
static void gather_taps(const REAL *weight, long length, long in, long out, int backward,
                        Taps taps) {
    FOR(p, 9)
        FOR(i, SIDE)
            if (backward)
                memcpy(taps[8 - p][i], &weight[((in + i) * 9 + p) * length + out], sizeof **taps);
            else
                UNROLLED(j, SIDE) taps[p][j][i] = weight[((out + i) * 9 + p) * length + in + j];
}

static void transform_taps(Taps taps, Block out) {
    FOR(i, SIDE)
        for (int j = 0; j < SIDE; j += LANES) {
            vector square[36];
            UNROLLED(p, 9) square[p] = AT(&taps[p][i][j]);
            transform(&G, PLAIN, square);
            UNROLLED(p, 36) AT(&out[p][i][j]) = square[p];
        }
}

static void add_to_filters(Block sums, REAL *weight, long channels) {
    FOR(i, SIDE)
        for (int j = 0; j < SIDE; j += LANES) {
            vector square[36];
            UNROLLED(p, 36) square[p] = AT(&sums[p][i][j]);
            transform(&G, TRANSPOSED, square);
            UNROLLED(p, 9) AT(&weight[(i * 9 + p) * channels + j]) += square[p];
        }
}

static int convolve(Shape s, long inputs, long outputs, int backward, const REAL *maps,
                    const REAL *weight, REAL *result) {
    Tile tiles[SIDE];
    long ins = inputs / SIDE, outs = outputs / SIDE, length = backward ? outputs : inputs;
    Block *blocks = aligned_alloc(LINE, (2 + ins) * sizeof(Block) + ins * outs * sizeof(Taps));
    if (!blocks) return 1;
    Block *filters = blocks, *sums = blocks + 1, *read = blocks + 2;
    Taps *taps = (Taps *)(read + ins);
    /* The rounded-up rows of a product are never used, but stray values there could slow it. */
    memset(read, 0, ins * sizeof(Block));
    FOR(k, s.clients)
        for (long first = 0, count; (count = list_tiles(s, first, tiles)); first += count) {
            read_tiles(&B, TRANSPOSED, s, tiles, count, maps + k * inputs, inputs, read);
            FOR(o, outs) {
                FOR(i, ins) {
                    if (first == 0)
                        gather_taps(weight + k * outputs * 9 * inputs, length, i * SIDE, o * SIDE,
                                    backward, taps[o * ins + i]);
                    /* Anew for each lot of tiles: kept, they would take four times the room. */
                    transform_taps(taps[o * ins + i], *filters);
                    multiply(read[i], PLAIN, *filters, count, SIDE, i > 0, *sums);
                }
                write_tiles(*sums, s, tiles, count, result + k * outputs + o * SIDE, outputs);
            }
        }
    free(blocks);
    return 0;
}

int forward(long batch, long height, long width, long clients, long inputs, long outputs,
            const REAL *maps, const REAL *weight, REAL *result) {
    Shape s = {batch, height, width, clients};
    return convolve(s, inputs, outputs, 0, maps, weight, result);
}

/* It is a convolution too, with the filters turned by 180°, and inputs and outputs swapped. */
int maps_gradient(long batch, long height, long width, long clients, long inputs, long outputs,
                  const REAL *of_result, const REAL *weight, REAL *of_maps) {
    Shape s = {batch, height, width, clients};
    return convolve(s, outputs, inputs, 1, of_result, weight, of_maps);
}

/* Adds the weights' gradient Gᵀ [Σ_tiles (A g Aᵀ) ⊙ (Bᵀ x B)] G, where g is the result's. */
int add_weight_gradient(long batch, long height, long width, long clients, long inputs,
                        long outputs, const REAL *maps, const REAL *of_result, REAL *of_weight) {
    Shape s = {batch, height, width, clients};
    Tile tiles[SIDE];
    long ins = inputs / SIDE, outs = outputs / SIDE;
    Block *sums = aligned_alloc(LINE, (1 + ins + outs) * sizeof(Block));
    if (!sums) return 1;
    Block *read = sums + 1, *gradients = read + ins;
    FOR(k, clients)
        for (long first = 0, count; (count = list_tiles(s, first, tiles)); first += count) {
            read_tiles(&B, TRANSPOSED, s, tiles, count, maps + k * inputs, inputs, read);
            read_tiles(&A, PLAIN, s, tiles, count, of_result + k * outputs, outputs, gradients);
            FOR(o, outs)
                FOR(i, ins) {
                    multiply(gradients[o], TRANSPOSED, read[i], SIDE, count, 0, *sums);
                    long corner = (k * outputs + o * SIDE) * 9 * inputs + i * SIDE;
                    add_to_filters(*sums, of_weight + corner, inputs);
                }
        }
    free(sums);
    return 0;
}
