// The sparse product: one matrix of one template, times the witness, for every instance.
#pragma once

#include "common.cuh"

constexpr u32 PORT = 1u << 31;

// A column is an offset from the instance's first variable or, with PORT, an index into its ports.
struct alignas(8) Term {
    u32 column, coefficient;
};

struct Instance {
    u32 first_row, first_variable, first_port;
};

enum Action : u32 { SET, SET_BIT_REVERSED, ADD, MULTIPLY, ADD_PRODUCT, LIST };

// The byte of a row whose value is in a list.
constexpr int WIDE_ROW = -128;

// What the value of each row in [first, end) does to a vector. Row i has element i of it, and of
// `factors`, modulo their lengths. With LIST, `values` has an element for each row in `wide`.
struct RowValues {
    Fr weight;  // of an addend, if `weighted`
    Fr* values;
    const Fr* factors;
    Mask shift;  // if there is one, its rows have one taken from them
    Mask wide;
    int8_t* bytes;
    u32 first, end, log_length, log_factors, action, weighted;

    DEVICE bool has(u32 row) const { return first <= row && row < end; }

    DEVICE void put(u32 row, Fr value) const {
        if (shift.words && shift.test(row)) value = value - Fr::one();
        if (action == LIST) {
            values[wide.rank(row)] = value;
            bytes[row] = WIDE_ROW;
            return;
        }
        if (action == SET || action == SET_BIT_REVERSED) {
            values[action == SET ? row : __brev(row) >> (32 - log_length)] = value;
            return;
        }
        Fr& out = values[row % (1u << log_length)];
        if (value.is_zero()) {
            if (action == MULTIPLY) out = value;
            return;
        }
        if (action != ADD) {
            value = value * (action == MULTIPLY ? out : factors[row % (1u << log_factors)]);
        }
        if (weighted) value = value * weight;
        out = action == MULTIPLY ? value : out + value;
    }
};

struct SparseProduct {
    RowValues out;
    const u32* starts;  // of each row's terms
    const Term* terms;
    const Instance* instances;
    const u32* ports;
    const Fr* coefficients;
    Witness head, rest;  // for the variables below `head_end`, and for the others
    Witness base;        // if it has ones, it is taken from those; it is wide only where they are
    u32 head_end, instance_count;

    DEVICE u32 variable(const Instance& instance, Term term) const {
        return term.column & PORT ? ports[instance.first_port + (term.column & ~PORT)]
                                  : instance.first_variable + term.column;
    }

    // Sums every `step`th term of a row. Only a wide variable costs a multiplication.
    DEVICE Fr sum(const Instance& instance, u32 row, u32 offset, u32 step) const {
        Fr total = Fr::zero();
        for (u32 i = starts[row] + offset, end = starts[row + 1]; i < end; i += step) {
            const Term term = terms[i];
            const u32 at = variable(instance, term);
            const Witness witness = at < head_end ? head : rest;
            const bool base_is_one = base.ones && base.is_one(at);
            if (witness.wide.test(at)) {
                Fr value = witness.values[witness.wide.rank(at)];
                if (base_is_one) value = value - Fr::one();
                if (base.ones && base.wide.test(at))
                    value = value - base.values[base.wide.rank(at)];
                total = total + coefficients[term.coefficient] * value;
            } else if (witness.is_one(at) != base_is_one) {
                const Fr coefficient = coefficients[term.coefficient];
                total = total + Fr::select(base_is_one, -coefficient, coefficient);
            }
        }
        return total;
    }
};

// A thread for each of `rows` in each instance.
KERNEL(256) evaluate_short_rows(SparseProduct product, const u32* rows, u32 row_count) {
    const u32 i = thread_index();
    if (i / row_count >= product.instance_count) return;
    const Instance instance = product.instances[i / row_count];
    const u32 row = rows[i % row_count];
    if (!product.out.has(instance.first_row + row)) return;
    product.out.put(instance.first_row + row, product.sum(instance, row, 0, 1));
}

constexpr u32 ROW_THREADS = 16;

// ROW_THREADS threads for each of `rows` in each instance.
KERNEL(256) evaluate_long_rows(SparseProduct product, const u32* rows, u32 row_count) {
    __shared__ Fr partial[256];
    const u32 i = thread_index() / ROW_THREADS, lane = threadIdx.x % ROW_THREADS;
    const bool exists = i / row_count < product.instance_count;
    const Instance instance = product.instances[exists ? i / row_count : 0];
    const u32 row = rows[i % row_count];
    const bool live = exists && product.out.has(instance.first_row + row);
    Fr total = live ? product.sum(instance, row, lane, ROW_THREADS) : Fr::zero();
    for (u32 half = ROW_THREADS / 2; half > 0; half /= 2) {
        if (lane >= half && lane < 2 * half) partial[threadIdx.x] = total;
        __syncthreads();
        if (lane < half) total = total + partial[threadIdx.x + half];
    }
    if (live && lane == 0) product.out.put(instance.first_row + row, total);
}

// Zeroes the rows between the circuit's last and the end of the domain.
KERNEL(256) pad_rows(RowValues out) {
    const u32 row = out.end + thread_index();
    if (row >> out.log_length == 0) out.put(row, Fr::zero());
}
