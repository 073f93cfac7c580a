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

// A vector with an element for each row of the domain.
struct RowValues {
    Fr* values;
    u32 log_domain, bit_reversed;

    DEVICE Fr& operator[](u32 row) const {
        return values[bit_reversed ? __brev(row) >> (32 - log_domain) : row];
    }
};

struct SparseProduct {
    const u32* starts;  // of each row's terms
    const Term* terms;
    const Instance* instances;
    const u32* ports;
    const Fr* coefficients;
    Witness witness;
    RowValues out;
    u32 instance_count;

    // Sums every `step`th term of a row. Only a wide variable costs a multiplication.
    DEVICE Fr sum(const Instance& instance, u32 row, u32 offset, u32 step) const {
        Fr total = Fr::zero();
        for (u32 i = starts[row] + offset, end = starts[row + 1]; i < end; i += step) {
            const Term term = terms[i];
            const u32 variable = term.column & PORT
                                     ? ports[instance.first_port + (term.column & ~PORT)]
                                     : instance.first_variable + term.column;
            const bool wide = witness.wide.test(variable);
            if (!wide && !witness.is_one(variable)) continue;
            Fr addend = coefficients[term.coefficient];
            if (wide) addend = addend * witness.values[witness.wide.rank(variable)];
            total = total + addend;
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
    product.out[instance.first_row + row] = product.sum(instance, row, 0, 1);
}

// LANES threads for each of `rows` in each instance.
KERNEL(256) evaluate_long_rows(SparseProduct product, const u32* rows, u32 row_count) {
    constexpr u32 LANES = 16;
    __shared__ Fr partial[256];
    const u32 i = thread_index() / LANES, lane = threadIdx.x % LANES;
    const bool live = i / row_count < product.instance_count;
    const Instance instance = product.instances[live ? i / row_count : 0];
    const u32 row = rows[i % row_count];
    Fr total = live ? product.sum(instance, row, lane, LANES) : Fr::zero();
    for (u32 half = LANES / 2; half > 0; half /= 2) {
        if (lane >= half && lane < 2 * half) partial[threadIdx.x] = total;
        __syncthreads();
        if (lane < half) total = total + partial[threadIdx.x + half];
    }
    if (live && lane == 0) product.out[instance.first_row + row] = total;
}

// Zeroes the rows between the circuit's last and the end of the domain.
KERNEL(256) pad_rows(RowValues out, u32 rows) {
    const u32 row = rows + thread_index();
    if (row >> out.log_domain == 0) out[row] = Fr::zero();
}
