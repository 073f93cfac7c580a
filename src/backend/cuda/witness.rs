//! A witness on the GPU. Values that follow from others are made there, and do not cross the bus.

use std::ops::Range;

use anyhow::Result;
use bytemuck::cast_slice;

use super::{
    Cuda, abi,
    memory::Buffer,
    stream::{Grid, launch},
};
use crate::r1cs::{Duplicate, RepeatedBlock, Shape, StoredValues, Witness};

/// The host expands fewer stored values than this sooner than kernels get their turn.
const LEAST_EXPANDED: usize = if cfg!(test) { 40 } else { 1 << 20 };
/// The same for what is left once some have been expanded.
const LEAST_STEP: usize = LEAST_EXPANDED / 8;

pub struct GpuWitness {
    _buffer: Buffer,
    /// Its addresses are those that a whole witness would start at.
    pub view: abi::Witness,
    pub has_booleans: bool,
    pub repeats: Option<RepeatedBlock>,
    pub duplicates: Vec<Duplicate>,
    first_word: usize,
    wide_ranks: Vec<u32>,
}

impl GpuWitness {
    /// The number of wide variables before a word. It panics if that is not loaded.
    pub fn wide_rank(&self, word: usize) -> usize {
        self.wide_ranks[word - self.first_word] as usize
    }
}

impl Cuda {
    pub(super) fn upload_witness(
        &self,
        witness: &Witness,
        variables: Range<usize>,
    ) -> Result<GpuWitness> {
        let extents = witness.extents(&variables)?;
        let mut bytes = 0;
        let places = extents.each_ref().map(|extent| {
            bytes += extent.end - extent.start;
            bytes - (extent.end - extent.start)..bytes
        });
        let buffer = self.reserved()?.witnesses.take(bytes as usize)?;
        let read = |start: usize, out: &mut [u8]| {
            let (start, end) = (start as u64, (start + out.len()) as u64);
            for (extent, place) in extents.iter().zip(&places) {
                let (from, to) = (place.start.max(start), place.end.min(end));
                if from < to {
                    let out = &mut out[(from - start) as usize..(to - start) as usize];
                    witness.read_at(out, extent.start + from - place.start)?;
                }
            }
            Ok(())
        };
        let (distinct, period) = witness.distinct_bytes(&extents[0]);
        let repeated = distinct as usize..places[0].end as usize;
        let first = extents[0].start as usize / 32;
        let expanded = match witness.stored_values()? {
            Some(stored) => self.expand(&stored, first..first + repeated.start / 32, &buffer)?,
            None => 0..0,
        };
        for part in [0..expanded.start, expanded.end..repeated.start, repeated.end..buffer.bytes()]
        {
            self.uploader.fill_part(&buffer, part, read)?;
        }
        if !repeated.is_empty() {
            self.uploader.repeat(&buffer, repeated, period as usize)?;
        }
        let [ones, words, ranks] = witness.shape.offsets();
        let origin = |table: usize, offset: u64| {
            (buffer.address() + places[table].start).wrapping_sub(extents[table].start - offset)
        };
        let view = abi::Witness {
            values: origin(0, 0),
            ones: origin(1, ones),
            wide: abi::Mask { words: origin(2, words), ranks: origin(3, ranks) },
        };
        let first_word = variables.start / 64;
        let wide_ranks = witness.wide_ranks(first_word..variables.end.div_ceil(64))?;
        let Shape { variables, wide, repeats, .. } = witness.shape;
        let (has_booleans, duplicates) = (wide < variables, witness.duplicates()?);
        Ok(GpuWitness {
            _buffer: buffer,
            view,
            has_booleans,
            repeats,
            duplicates,
            first_word,
            wide_ranks,
        })
    }

    /// Writes the middle of the wide values at `places`, for which `buffer` starts with room, from
    /// their stored values. Returns the bytes that are done once the uploader's stream is.
    ///
    /// The stored values go to the start of that room and the S-boxes to its end. Each step spreads
    /// out those of the last stored values whose places are past all that are left: about two thirds.
    fn expand(
        &self,
        stored: &StoredValues,
        places: Range<usize>,
        buffer: &Buffer,
    ) -> Result<Range<usize>> {
        let sboxes: &[u8] = cast_slice(stored.sboxes);
        let sboxes_place = places.end.saturating_sub(sboxes.len().div_ceil(32));
        let all = stored.within(places.start..sboxes_place);
        if all.len() < LEAST_EXPANDED {
            return Ok(0..0);
        }
        let (uploader, offset) = (&self.uploader, |place: usize| 32 * (place - places.start));
        uploader.fill_part(buffer, 0..32 * all.len(), |start, out| {
            Ok(stored.read(out, all.start + start / 32)?)
        })?;
        let sboxes_at = offset(sboxes_place);
        uploader.fill_part(buffer, sboxes_at..sboxes_at + sboxes.len(), |start, out| {
            out.copy_from_slice(&sboxes[start - sboxes_at..][..out.len()]);
            Ok(())
        })?;

        let origin = |before: usize| buffer.address().wrapping_sub(32 * before as u64);
        let mut end = all.end;
        while let first = stored.index_from(places.start + end - all.start)
            && first + LEAST_STEP <= end
        {
            let blocks = abi::Expansion {
                values: origin(places.start).wrapping_add(32 * stored.packing.head as u64),
                stored: origin(all.start),
                sboxes: buffer.address() + sboxes_at as u64,
                sbox_count: stored.sboxes.len() as u32,
                stored_each: stored.packing.stored as u32,
                first: first as u32,
                end: end as u32,
            };
            // SAFETY: it writes after the stored values that are left, and before the S-boxes.
            unsafe {
                launch!(uploader.stream, "expand_sboxes", Grid::of(end - first, 256), blocks)?
            };
            end = first;
        }
        Ok(offset(stored.place_of(end))..offset(stored.place_of(all.end)))
    }
}

#[cfg(test)]
mod tests {
    use blstrs::Scalar;

    use super::{
        super::{Card, bytes::scalar_bytes},
        *,
    };
    use crate::{
        backend::{DeviceBackend, LaneBackend, suite},
        r1cs::{Assignment, Draft, reference::pack_repeated},
    };

    #[test]
    #[ignore = "needs a GPU"]
    fn repeated_values_are_copied_on_the_gpu_and_cross_the_bus_once() {
        let gpu = suite::lane(Cuda::new(Card::first().unwrap()).unwrap());
        let values: Vec<_> = (2..85).map(Scalar::from).collect();
        let (head, block) = values.split_at(70);
        let (z, all) = (pack_repeated(head, block, 100), [head, &block.repeat(100)].concat());
        for (variables, sent) in [(0..all.len(), 83), (0..64, 64), (64..128, 19), (640..1280, 13)] {
            let before = gpu.uploaded_bytes();
            let loaded = gpu.load_witness(&z, variables.clone()).unwrap();
            let tables = 20 * variables.len().div_ceil(64);
            assert_eq!(gpu.uploaded_bytes() - before, (32 * sent + tables) as u64);
            let mut found = vec![0; 32 * variables.len()];
            gpu.stream.download(&loaded._buffer, &mut found).unwrap();
            assert!(found == scalar_bytes(&all[variables]));
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_gpu_expands_any_slice_as_the_host_does() {
        let gpu = suite::lane(Cuda::new(Card::first().unwrap()).unwrap());
        let head = Assignment::with_inputs((2..71).map(Scalar::from));
        let draft = Draft::new(head, 40).unwrap();
        let place = |index: usize| {
            let mut z = Assignment::default();
            for step in 0..11 {
                let x = -Scalar::from(20 * index as u64 + step + 2);
                _ = if step % 4 == 1 { z.field(x) } else { z.s_box(x, Scalar::from(step)) };
            }
            // SAFETY: no other thread has the draft.
            unsafe { draft.place(index, &z) }.unwrap()
        };
        let placed = (0..40).map(place).collect();
        let z = draft.finish(placed, 9).unwrap();
        let all = z.scalars();
        let ends = || (0..all.len()).step_by(64).chain([all.len()]);
        for variables in ends().flat_map(|first| ends().map(move |end| first..end)) {
            if variables.is_empty() {
                continue;
            }
            let before = gpu.uploaded_bytes();
            let loaded = gpu.load_witness(&z, variables.clone()).unwrap();
            if variables.len() == all.len() {
                assert!(gpu.uploaded_bytes() - before < 32 * all.len() as u64 / 2);
            }
            // The constant one is a bit.
            let wide = scalar_bytes(&all[variables.start.max(1)..variables.end]);
            let mut found = vec![0; wide.len()];
            gpu.stream.download(&loaded._buffer, &mut found).unwrap();
            assert!(found == wide, "{variables:?}");
        }
    }
}
