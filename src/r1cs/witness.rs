//! Packed witnesses: a bit for each boolean variable, a field element for each of the rest.

use blstrs::Scalar;

use super::{Bits, Mask};

/// The values of a run of variables, in the order of their allocation.
#[derive(Default)]
pub struct Assignment {
    ones: Bits,
    /// Ends at the last wide variable.
    wide: Bits,
    values: Vec<Scalar>,
}

impl Assignment {
    /// The start of a witness: the constant one, then the public inputs.
    pub fn with_inputs(inputs: impl IntoIterator<Item = Scalar>) -> Self {
        let mut assignment = Self::default();
        assignment.bits(1, 1);
        for input in inputs {
            assignment.field(input);
        }
        assignment
    }

    /// Allocates the low `count` bits of `value`, least significant first.
    #[inline]
    pub fn bits(&mut self, value: u64, count: u32) {
        self.ones.push(value, count);
    }

    /// Allocates a wide variable and hands its value back.
    #[inline]
    pub fn field(&mut self, value: Scalar) -> Scalar {
        self.wide.pad_to(self.ones.len());
        self.wide.push(1, 1);
        self.ones.push(0, 1);
        self.values.push(value);
        value
    }

    /// What these variables add to [`Witness::bytes`], rounded up.
    pub fn bytes(&self) -> u64 {
        packed_bytes(self.ones.len(), self.values.len())
    }
}

fn packed_bytes(variables: usize, wide: usize) -> u64 {
    8 * variables.div_ceil(64) as u64 + Mask::bytes(variables) + 32 * wide as u64
}

/// The value of every variable of a circuit.
pub struct Witness {
    /// The boolean variables that are one.
    pub ones: Bits,
    /// The variables that are field elements.
    pub wide: Mask,
    /// Those elements in order, in the pieces that they were made in: joining them would copy
    /// gigabytes for a WindowPoSt.
    pub values: Vec<Vec<Scalar>>,
}

impl FromIterator<Assignment> for Witness {
    fn from_iter<I: IntoIterator<Item = Assignment>>(pieces: I) -> Self {
        let (mut ones, mut wide, mut values) = (Bits::default(), Bits::default(), Vec::new());
        for mut piece in pieces {
            ones.append(&piece.ones);
            wide.append(&piece.wide);
            wide.pad_to(ones.len());
            piece.values.shrink_to_fit();
            values.push(piece.values);
        }
        Self { ones, wide: wide.into(), values }
    }
}

impl Witness {
    pub fn variables(&self) -> usize {
        self.ones.len()
    }

    pub fn bytes(&self) -> u64 {
        packed_bytes(self.variables(), self.wide.count())
    }

    /// Every variable as a field element.
    #[cfg(test)]
    pub fn unpacked(&self) -> Vec<Scalar> {
        let mut values = self.values.iter().flatten();
        (0..self.variables())
            .map(|i| match self.wide.bits().get(i) {
                true => *values.next().unwrap(),
                false => Scalar::from(u64::from(self.ones.get(i))),
            })
            .collect()
    }
}
