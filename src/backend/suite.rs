//! The cases that every back end must pass, against blst and plain references.

use std::io::Write;

use blstrs::{G1Projective, G2Projective, Scalar};
use ff::{Field, PrimeField};
use group::{Group, UncompressedEncoding};
use rand::{Rng, SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;

use super::{
    Backend, Curve, Demand, LEAST_SCRATCH_BYTES, MAX_BATCH, Order, Part, PointSource, Root,
    Selection, Stay, Transform,
};
use crate::r1cs::{
    Bits, Mask, Side, Sparse, Term, record,
    reference::{Mixer, Synthesis, Toy, pack, pack_hashes, pack_repeated},
};

const DEMAND: Demand = Demand {
    twiddle_bytes: 96 << 10,
    work_bytes: 256 << 20,
    witness_bytes: 16 << 20,
    piece_bytes: 0,
};

/// Defines a test for each case, on the back end that `$open` gives.
macro_rules! backend_suite {
    ($open:expr $(, #[$attribute:meta])?) => {
        crate::backend::suite::backend_suite!(@cases $open, [$(#[$attribute])?],
            backend::scalar_arithmetic_matches_blst,
            backend::ntts_match_horners_rule,
            backend::slopes_match_the_product_rule,
            backend::small_values_follow_the_product_rule_too,
            backend::slopes_in_parts_add_up_to_the_whole,
            backend::maps_of_points_match_their_logarithms,
            backend::msms_match_double_and_add,
            backend::large_msms_match_their_logarithms,
            backend::witness_msms_match_their_logarithms,
            backend::a_repeated_block_counts_each_time,
            backend::duplicates_count_each_time,
            backend::multiples_of_the_generator_match_blst,
            backend::a_point_off_the_curve_is_located,
            backend::the_sparse_product_matches_plain_synthesis,
            backend::a_baseline_is_taken_from_every_row,
            groth16::fixed_blinding_gives_bellpersons_bytes,
            groth16::a_key_derived_at_cc52efa_proves,
            groth16::bellperson_proves_with_our_key
        );
    };
    (@cases $open:expr, $attributes:tt, $($module:ident::$case:ident),*) => {
        $(crate::backend::suite::backend_suite!(@case $open, $attributes, $module, $case);)*
    };
    (@case $open:expr, [$($attribute:tt)*], $module:ident, $case:ident) => {
        #[test]
        $($attribute)*
        fn $case() {
            crate::$module::suite::$case(&crate::backend::suite::lane($open));
        }
    };
}
pub(crate) use backend_suite;

pub fn lane<B: Backend>(device: B) -> B {
    device.lane(DEMAND).unwrap()
}

pub fn rng() -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(7)
}

fn random_scalars(count: usize, rng: &mut ChaCha8Rng) -> Vec<Scalar> {
    (0..count).map(|_| Scalar::random(&mut *rng)).collect()
}

/// Values at the ends of the field, of signed windows, and of a limb's carries.
fn edge_scalars() -> Vec<Scalar> {
    let power = |bits: u64| Scalar::from(2).pow_vartime([bits]);
    let limbs = |l: [u64; 4]| Scalar::from(blst::blst_fr { l });
    let mut edges = vec![
        Scalar::ZERO,
        Scalar::ONE,
        Scalar::TWO_INV,
        limbs([1, 0, 0, 0]),
        limbs([!0, !0, !0, 1 << 62]),
    ];
    edges.extend(
        [1, 7, 8, 31, 32, 64, 253, 254]
            .into_iter()
            .flat_map(|bits| [power(bits), power(bits) - Scalar::ONE]),
    );
    edges.iter().flat_map(|&edge| [edge, -edge]).collect()
}

fn padded(mut scalars: Vec<Scalar>) -> Vec<Scalar> {
    scalars.resize(scalars.len().next_power_of_two(), Scalar::ONE);
    scalars
}

fn encoded<C: Curve>(points: &[C]) -> Vec<u8> {
    C::encode(&C::normalize(points))
}

fn load_bytes<B: Backend, C: Curve>(backend: &B, bytes: &[u8]) -> anyhow::Result<B::Points<C>> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&[&[0; 5], bytes].concat()).unwrap();
    backend.load_points(PointSource::new(&file, 5, bytes.len() / C::BYTES), Stay::Resident)
}

pub fn loaded<B: Backend, C: Curve>(backend: &B, points: &[C]) -> B::Points<C> {
    load_bytes::<B, C>(backend, &encoded(points)).unwrap()
}

/// Points with known logarithms, so that any sum of them can be checked with one multiplication.
fn known_points<B: Backend, C: Curve>(backend: &B, count: usize) -> (B::Points<C>, Vec<Scalar>) {
    let [start, step] = [Scalar::from(3).pow_vartime([500]), Scalar::from(5).pow_vartime([400])];
    let stride = C::generator() * step;
    let next = |&(point, log): &(C, Scalar)| Some((point + stride, log + step));
    let (points, logs): (Vec<C>, _) =
        std::iter::successors(Some((C::generator() * start, start)), next).take(count).unzip();
    (loaded(backend, &points), logs)
}

fn dot<'a>(a: impl IntoIterator<Item = &'a Scalar>, b: &[Scalar]) -> Scalar {
    a.into_iter().zip(b).map(|(a, b)| a * b).sum()
}

fn bit_reversed(index: usize, n: usize) -> usize {
    index.reverse_bits() >> (usize::BITS - n.ilog2())
}

pub fn scalar_arithmetic_matches_blst(backend: &impl Backend) {
    let values = [edge_scalars(), random_scalars(20, &mut rng())].concat();
    let (a, b): (Vec<_>, Vec<_>) =
        values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b))).unzip();
    let (a, b) = (padded(a), padded(b));
    let expected = |f: &dyn Fn(Scalar, Scalar) -> Scalar| {
        a.iter().zip(&b).map(|(&a, &b)| f(a, b)).collect::<Vec<_>>()
    };

    let product = backend.product(&backend.vector(&a), &backend.vector(&b)).unwrap();
    assert!(backend.values(&product) == expected(&|a, b| a * b));
    let product = backend.product_in_place(backend.vector(&a), backend.vector(&b)).unwrap();
    assert!(backend.values(&product) == expected(&|a, b| a * b));
    for (x, y) in
        [(Scalar::ONE, Scalar::ONE), (Scalar::ONE, -Scalar::ONE), (a[a.len() / 2], Scalar::TWO_INV)]
    {
        let sum = backend.combine((backend.vector(&a), x), (backend.vector(&b), y)).unwrap();
        assert!(backend.values(&sum) == expected(&|a, b| a * x + b * y));
    }
}

pub fn ntts_match_horners_rule(backend: &impl Backend) {
    let rng = &mut rng();
    for log_n in [1, 2, 3, 6, 9, 10, 13, 14, 15, 19] {
        let n = 1 << log_n;
        let mut input = random_scalars(n, rng);
        input.iter_mut().zip(edge_scalars()).skip(2).for_each(|(value, edge)| *value = edge);
        let root = Scalar::ROOT_OF_UNITY.pow_vartime([1 << (Scalar::S - log_n - 1)]);
        // Every place of a small transform; of a large one, both ends and a few between.
        let places: Vec<usize> = if n <= 1024 {
            (0..n).collect()
        } else {
            (0..6).map(|_| rng.gen_range(0..n)).chain([0, n - 1]).collect()
        };

        for transform in [Transform::FromDomain, Transform::ToCoset, Transform::FromCoset] {
            let mut vector = backend.vector(&input);
            backend.ntt(&mut vector, transform).and_then(|()| backend.finish()).unwrap();
            let output = backend.values(&vector);
            let (coefficients, values, scale) = match transform {
                Transform::ToCoset => (&input, &output, 1),
                _ => (&output, &input, n as u64),
            };
            for &place in &places {
                let x =
                    root.pow_vartime([(2 * bit_reversed(place, n) + transform.root_node()) as u64]);
                let value = coefficients
                    .iter()
                    .rfold(Scalar::ZERO, |sum, coefficient| sum * x + coefficient);
                assert_eq!(
                    value,
                    values[place] * Scalar::from(scale),
                    "{transform:?} of 2^{log_n} at {place}"
                );
            }
        }
    }
}

/// The powers of the domain's generator.
fn domain(n: usize) -> Vec<Scalar> {
    let root = Scalar::ROOT_OF_UNITY.pow_vartime([1 << (Scalar::S - n.ilog2())]);
    std::iter::successors(Some(Scalar::ONE), |x| Some(x * root)).take(n).collect()
}

pub fn slopes_match_the_product_rule(backend: &impl Backend) {
    let rng = &mut rng();
    for n in [2, 8, 1 << 9, 1 << 11, 1 << 14, 1 << 16] {
        let powers = domain(n);
        // A polynomial of a few terms at each point: its value, and X times its derivative.
        let mut polynomial = || {
            let degrees = [0, 1, n / 2, n - 1, rng.gen_range(0..n), rng.gen_range(0..n)];
            let terms = degrees.map(|degree| (degree, Scalar::random(&mut *rng)));
            let at = |i: usize| {
                let values = terms.map(|(degree, weight)| weight * powers[i * degree % n]);
                (
                    values.iter().sum::<Scalar>(),
                    dot(&degrees.map(|d| Scalar::from(d as u64)), &values),
                )
            };
            (0..n).map(at).unzip::<_, _, Vec<_>, Vec<_>>()
        };
        let ((a, a_slopes), (b, b_slopes)) = (polynomial(), polynomial());
        let slopes = backend.product_slopes(backend.vector(&a), backend.vector(&b)).unwrap();
        let expected =
            (0..n).map(|i| (a_slopes[i] * b[i] + a[i] * b_slopes[i]) * Scalar::from(n as u64));
        assert!(backend.values(&slopes).into_iter().eq(expected), "{n} values");
    }
}

fn slopes_of(backend: &impl Backend, values: &[Scalar], part: Part) -> Vec<Scalar> {
    let mut vector = backend.vector(values);
    backend.slopes(&mut vector, part).unwrap();
    backend.values(&vector)
}

pub fn small_values_follow_the_product_rule_too(backend: &impl Backend) {
    let rng = &mut rng();
    for n in [1 << 8, 1 << 14] {
        // In Montgomery form, adding this changes a single limb.
        let near = Scalar::from(blst::blst_fr { l: [0, 1 << 32, 0, 0] });
        let mut value = |_| {
            let small = Scalar::from(rng.gen_range(0..7)) - Scalar::from(3);
            if rng.gen_ratio(1, 8) { small + near } else { small }
        };
        let [a, b] = [(); 2].map(|()| (0..n).map(&mut value).collect::<Vec<_>>());
        let [a_slopes, b_slopes] = [&a, &b].map(|values| slopes_of(backend, values, Part::WHOLE));
        let slopes = backend.product_slopes(backend.vector(&a), backend.vector(&b)).unwrap();
        let expected = (0..n).map(|i| a_slopes[i] * b[i] + a[i] * b_slopes[i]);
        assert!(backend.values(&slopes).into_iter().eq(expected), "{n} values");
    }
}

pub fn slopes_in_parts_add_up_to_the_whole(backend: &impl Backend) {
    // With the last, the later parts are beyond a GPU's twiddle matrices.
    for (n, of) in [(8, 4), (1 << 11, 2), (1 << 16, 4)] {
        let (values, m) = (random_scalars(n, &mut rng()), n / of);
        let mut sum = vec![Scalar::ZERO; n];
        for part in (0..of).map(|index| Part { index, of }) {
            let powers =
                |root: Root| (0..of as u64).map(move |q| part.twist(root).pow_vartime([q]));
            let mut folded = vec![Scalar::ZERO; m];
            for (run, weight) in values.chunks(m).zip(powers(Root::Forward)) {
                folded.iter_mut().zip(run).for_each(|(sum, value)| *sum += value * weight);
            }
            let found = slopes_of(backend, &folded, part);
            for (run, weight) in sum.chunks_mut(m).zip(powers(Root::Inverse)) {
                run.iter_mut().zip(&found).for_each(|(sum, value)| *sum += value * weight);
            }
        }
        assert!(sum == slopes_of(backend, &values, Part::WHOLE), "{n} values in {of} parts");
    }
}

pub fn maps_of_points_match_their_logarithms<B: Backend>(backend: &B) {
    type G1 = G1Projective;
    let points = |logs: &[Scalar]| logs.iter().map(|log| G1::generator() * log).collect::<Vec<_>>();
    let load = |logs: &[Scalar]| loaded::<B, G1>(backend, &points(logs));
    let holds = |found: &B::Points<G1>, logs: &[Scalar]| {
        let mut bytes = Vec::new();
        backend.write_points(found, logs.len(), &mut bytes).unwrap();
        bytes == encoded(&points(logs))
    };
    let rng = &mut rng();
    let small = (2..70).map(Scalar::from).collect();
    let scalars = [edge_scalars(), small, random_scalars(40, rng)].concat();
    let mut logs = random_scalars(scalars.len(), rng);
    logs[9] = Scalar::ZERO;

    let mut scaled = load(&logs);
    backend.scale_points(&mut scaled, |i| scalars[i]).unwrap();
    assert!(holds(&scaled, &logs.iter().zip(&scalars).map(|(a, b)| a * b).collect::<Vec<_>>()));

    let mut sums = load(&logs);
    backend.add_multiples((&mut sums, 3), &load(&logs[1..105]), |i| scalars[i]).unwrap();
    let mut expected = logs.clone();
    (0..104).for_each(|i| expected[3 + i] += logs[1 + i] * scalars[i]);
    assert!(holds(&sums, &expected));

    // No term; a term and its opposite; a term twice; and every point.
    let rows = [
        vec![],
        vec![(4, 2), (4, 3)],
        vec![(5, 20); 2],
        (0..scalars.len() as u32).zip(0..).collect(),
    ];
    let mut matrix = Sparse::default();
    for row in &rows {
        matrix.terms.extend(row.iter().map(|&(column, coefficient)| Term { column, coefficient }));
        matrix.starts.push(matrix.terms.len() as u32);
    }
    let sums =
        rows.map(|row| row.iter().map(|&(i, j)| logs[i as usize] * scalars[j as usize]).sum());
    assert_eq!(backend.sum_points(&load(&logs), &matrix, &scalars).unwrap(), points(&sums));

    for logs in
        [&logs[..2], &logs[..4], &logs[..32], &logs[..64], &[logs[0]; 16], &[Scalar::ZERO; 8]]
    {
        let (n, powers) = (logs.len(), domain(logs.len()));
        for (root, step) in [(Root::Forward, 1), (Root::Inverse, n - 1)] {
            let mut transformed = load(logs);
            backend.ntt_points(&mut transformed, root).unwrap();
            let expected = (0..n).map(|i| dot((0..n).map(|j| &powers[i * j * step % n]), logs));
            assert!(holds(&transformed, &expected.collect::<Vec<_>>()), "{n} points");
        }
    }
}

pub fn msms_match_double_and_add<B: Backend>(backend: &B) {
    fn cases<B: Backend, C: Curve>(backend: &B) {
        let rng = &mut rng();
        let distinct: Vec<C> = (0..77).map(|_| C::random(&mut *rng)).collect();
        let (p, q, zero, s) = (distinct[0], distinct[1], C::identity(), Scalar::random(&mut *rng));
        let edges = edge_scalars();
        let over_radix = Scalar::from(blst::blst_fr { l: [1, 0, 0, 0] });
        let edge_limbs = edges.iter().map(|edge| edge * over_radix).collect();
        let cases = [
            ("no points", vec![], vec![]),
            ("one point", vec![p], vec![s]),
            ("equal points", vec![p, p], vec![s, s]),
            ("opposite points", vec![p, -p], vec![s, s]),
            ("opposite scalars", vec![p, p, q], vec![s, -s, s]),
            ("infinity", vec![zero, p, zero, zero, q], vec![s; 5]),
            ("only infinity", vec![zero; 3], random_scalars(3, rng)),
            ("equal buckets", vec![p; 3], [1, 2, 3].map(Scalar::from).to_vec()),
            ("zero scalars", distinct[..9].to_vec(), vec![Scalar::ZERO; 9]),
            ("edge scalars", distinct[..edges.len()].to_vec(), edges.clone()),
            ("edge limbs", distinct[..edges.len()].to_vec(), edge_limbs),
            ("all scalars alike", distinct.clone(), vec![s; 77]),
            ("all points and scalars alike", vec![p; 131], vec![s; 131]),
            ("alternating signs", [p, -p].repeat(40), vec![s; 80]),
            ("an odd length", distinct, random_scalars(77, rng)),
        ];
        for (name, points, scalars) in cases {
            let expected: C =
                points.iter().zip(&scalars).map(|(&point, scalar)| point * scalar).sum();
            let loaded = loaded::<B, C>(backend, &points);
            let vector = backend.vector(&padded([&[s], &scalars[..]].concat()));
            assert_eq!(backend.msm::<C>(&loaded, &vector, 1).unwrap(), expected, "{name}");
        }
    }
    cases::<B, G1Projective>(backend);
    cases::<B, G2Projective>(backend);
}

/// A lane in which the largest cases here go in chunks.
fn cramped<B: Backend>(device: &B) -> B {
    device.lane(Demand { work_bytes: LEAST_SCRATCH_BYTES * 7 / 16, ..DEMAND }).unwrap()
}

pub fn large_msms_match_their_logarithms<B: Backend>(backend: &B) {
    fn cases<B: Backend, C: Curve>(backend: &B, count: usize) {
        let (points, logs) = known_points::<B, C>(backend, count);
        let random = random_scalars(count, &mut rng());
        let few_values = (0..count).map(|i| random[i % 3]).collect();
        for scalars in [random, few_values] {
            let sum =
                backend.msm::<C>(&points, &backend.vector(&padded(scalars.clone())), 0).unwrap();
            assert_eq!(sum, C::generator() * dot(&scalars, &logs));
        }
    }
    cases::<B, G1Projective>(backend, 40_001);
    cases::<B, G2Projective>(backend, 3_001);
    cases::<B, G1Projective>(&cramped(backend), 40_001);
}

pub fn witness_msms_match_their_logarithms<B: Backend>(backend: &B) {
    fn cases<B: Backend, C: Curve>(backend: &B, len: usize, wide_share: f64) {
        let rng = &mut rng();
        let mut used = Bits::default();
        (0..len).for_each(|_| used.push(rng.gen_bool(0.7).into(), 1));
        let used = Mask::from(used);
        let mut mixed = || {
            let value = |_| {
                if rng.gen_bool(wide_share) {
                    Scalar::random(&mut *rng)
                } else {
                    u64::from(rng.gen_bool(0.5)).into()
                }
            };
            edge_scalars().into_iter().chain((0..len).map(value)).take(len).collect::<Vec<_>>()
        };
        let mut witnesses = vec![mixed(), vec![Scalar::ZERO; len], vec![Scalar::ONE; len]];
        witnesses.resize_with(MAX_BATCH, mixed);
        let packed: Vec<_> = witnesses.iter().map(|values| pack(values)).collect();
        let mask = backend.load_mask(&used).unwrap();

        for (variables, batch) in [(0..len, MAX_BATCH), (0..len, 1), (128..192, 3), (64..len, 2)] {
            let chosen: Vec<usize> = variables.clone().filter(|&i| used.bits().get(i)).collect();
            let (points, logs) = known_points::<B, C>(backend, batch + chosen.len());
            let load = |z| backend.load_witness(z, variables.clone()).unwrap();
            let loaded: Vec<_> = packed[..batch].iter().map(load).collect();
            let selection = Selection { used: &mask, variables, first_point: batch };
            let loaded: Vec<_> = loaded.iter().collect();
            let sums = backend.witness_msm::<C>(&points, selection, &loaded).unwrap();
            let expected = witnesses[..batch]
                .iter()
                .map(|z| C::generator() * dot(chosen.iter().map(|&i| &z[i]), &logs[batch..]));
            assert_eq!(sums, expected.collect::<Vec<_>>());
        }
    }
    // On a GPU, so many points give a whole batch one pass, and the cramped lane takes two.
    cases::<B, G1Projective>(backend, 96_003, 0.005);
    cases::<B, G1Projective>(&cramped(backend), 40_003, 0.035);
    cases::<B, G2Projective>(backend, 333, 0.05);
}

pub fn a_repeated_block_counts_each_time<B: Backend>(backend: &B) {
    fn cases<B: Backend, C: Curve>(backend: &B, (period, times): (usize, usize)) {
        let rng = &mut rng();
        let (head, mut block) = (random_scalars(70, rng), random_scalars(period, rng));
        (block[1], block[2], block[4]) = (Scalar::ZERO, Scalar::ONE, Scalar::ONE);
        let (z, all) = (pack_repeated(&head, &block, times), [head, block.repeat(times)].concat());
        assert!(z.scalars() == all);
        let wide = all.iter().filter(|value| ![Scalar::ZERO, Scalar::ONE].contains(value));
        assert!(z.wide_values().unwrap().scalars().iter().eq(wide));

        let mut used = Bits::default();
        (0..all.len()).for_each(|_| used.push(rng.gen_bool(0.7).into(), 1));
        let used = Mask::from(used);
        let mask = backend.load_mask(&used).unwrap();
        for variables in [0..all.len(), 192..all.len() / 64 * 64, 64..192] {
            let chosen: Vec<usize> = variables.clone().filter(|&i| used.bits().get(i)).collect();
            let (points, logs) = known_points::<B, C>(backend, 1 + chosen.len());
            let loaded = backend.load_witness(&z, variables.clone()).unwrap();
            let selection = Selection { used: &mask, variables, first_point: 1 };
            let sums = backend.witness_msm::<C>(&points, selection, &[&loaded]).unwrap();
            assert_eq!(sums, [C::generator() * dot(chosen.iter().map(|&i| &all[i]), &logs[1..])]);
        }
    }
    cases::<B, G1Projective>(backend, (13, 160));
    cases::<B, G2Projective>(backend, (11, 25));
}

pub fn duplicates_count_each_time<B: Backend>(backend: &B) {
    fn cases<B: Backend, C: Curve>(backend: &B) {
        // A GPU has room for the sums of only some of these, and takes the 33 in two parts.
        let mut nodes = [&[131; 33][..], &[40; 9], &[5; 2], &[64; 3], &[7; 4], &[2, 300]].concat();
        let rng = &mut rng();
        let witnesses = [(); 3].map(|()| {
            nodes.shuffle(rng);
            pack_hashes(&nodes)
        });
        let wide_values = witnesses.each_ref().map(|z| z.wide_values().unwrap());
        for (batch, skipped) in [(&witnesses[..], 0), (&witnesses[..1], 0), (&wide_values, 640)] {
            let len = batch[0].shape.variables;
            let mut used = Bits::default();
            (0..len).for_each(|_| used.push(rng.gen_bool(0.7).into(), 1));
            let variables = skipped..len - skipped.min(len % 64 + 128);
            let chosen: Vec<usize> = variables.clone().filter(|&i| used.get(i)).collect();
            // With so few different points, sums meet equal ones, opposite ones and infinity.
            let few =
                [0, 1, 2, 3].map(|log| (C::generator() * Scalar::from(log), Scalar::from(log)));
            let signed = |_| match *few.choose(rng).unwrap() {
                (point, log) if rng.gen_bool(0.5) => (-point, -log),
                positive => positive,
            };
            let (points, logs): (Vec<C>, Vec<_>) = (0..=chosen.len()).map(signed).unzip();
            let points = loaded(backend, &points);

            let mask = backend.load_mask(&used.into()).unwrap();
            let load = |z| backend.load_witness(z, variables.clone()).unwrap();
            let loaded: Vec<_> = batch.iter().map(load).collect();
            let selection = Selection { used: &mask, variables, first_point: 1 };
            let loaded: Vec<_> = loaded.iter().collect();
            let sums = backend.witness_msm::<C>(&points, selection, &loaded).unwrap();
            let expected = batch.iter().map(|z| z.scalars());
            let expected = expected.map(|z| dot(chosen.iter().map(|&i| &z[i]), &logs[1..]));
            assert_eq!(sums, expected.map(|log| C::generator() * log).collect::<Vec<_>>());
        }
    }
    cases::<B, G1Projective>(backend);
    cases::<B, G2Projective>(backend);
}

pub fn multiples_of_the_generator_match_blst<B: Backend>(backend: &B) {
    fn case<B: Backend, C: Curve>(backend: &B) {
        let scalars = [edge_scalars(), random_scalars(33, &mut rng())].concat();
        let mut bytes = Vec::new();
        backend.write_multiples::<C>(&scalars, &mut bytes).unwrap();
        let expected = scalars
            .iter()
            .flat_map(|s| (C::generator() * s).to_affine().to_uncompressed().as_ref().to_vec());
        assert!(bytes.into_iter().eq(expected));
    }
    case::<B, G1Projective>(backend);
    case::<B, G2Projective>(backend);
}

pub fn a_point_off_the_curve_is_located<B: Backend>(backend: &B) {
    fn case<B: Backend, C: Curve>(backend: &B) {
        let start = 2 * C::BYTES;
        let damages: [fn(&mut [u8]); 4] =
            [|p| p[70] ^= 1, |p| p.fill(0), |p| p[0] |= 0x80, |p| p[..48].fill(0x1f)];
        for damage in damages {
            let mut bytes = encoded(&[C::generator(); 4]);
            damage(&mut bytes[start..start + C::BYTES]);
            let error = load_bytes::<B, C>(backend, &bytes).err().unwrap();
            assert_eq!(
                error.to_string(),
                format!("the point at byte {} is not on the curve", 5 + start)
            );
        }
    }
    case::<B, G1Projective>(backend);
    case::<B, G2Projective>(backend);
}

pub fn the_sparse_product_matches_plain_synthesis(backend: &impl Backend) {
    let toy = Toy { seed: 3, blocks: 5 };
    let (synthesis, matrices) =
        (Synthesis::of(toy), record(Toy { blocks: 1, ..toy }, toy.blocks).unwrap());
    let n = matrices.domain();
    let witness = backend.load_witness(&synthesis.witness(), 0..matrices.variables).unwrap();
    let (rng, mut shift, mut shifted) = (&mut rng(), Bits::default(), synthesis.rows.clone());
    for value in &mut shifted[0] {
        let bit = rng.gen_range(0..2);
        shift.push(bit, 1);
        *value -= Scalar::from(bit);
    }
    let shift = backend.load_mask(&shift.into()).unwrap();
    let matrices = backend.load_matrices(&matrices.into(), None).unwrap();
    let cases =
        [(Order::Natural, Some(&shift), &shifted), (Order::BitReversed, None, &synthesis.rows)];
    for (order, shift, rows) in cases {
        let vectors = backend.evaluate(&matrices, &witness, order, shift).unwrap();
        for (vector, rows) in vectors.iter().zip(rows) {
            let row = |i| if order == Order::Natural { i } else { bit_reversed(i, n) };
            let expected = (0..n).map(|i| rows.get(row(i)).copied().unwrap_or(Scalar::ZERO));
            assert!(backend.values(vector).into_iter().eq(expected));
        }
    }
}

/// A circuit's matrices with a baseline, a witness, and its rows less the baseline's.
pub fn deviating<B: Backend>(
    backend: &B,
    blocks: usize,
) -> (B::Matrices, B::Witness, [Vec<Scalar>; 2]) {
    let circuit = Mixer { seed: 3, blocks };
    let matrices = record(Mixer { blocks: 1, ..circuit }, blocks).unwrap().shortened();
    let (synthesis, baseline) =
        (Synthesis::of(circuit), Mixer { seed: 4, blocks }.hints().baseline.unwrap());
    let rows = [Side::A, Side::B].map(|side| {
        let mut rows = baseline.values.rows(&matrices, side);
        rows.iter_mut()
            .zip(&synthesis.rows[side as usize])
            .for_each(|(base, row)| *base = row - *base);
        rows
    });
    let witness = backend.load_witness(&synthesis.witness(), 0..matrices.variables).unwrap();
    (backend.load_matrices(&matrices.into(), Some(&baseline.into())).unwrap(), witness, rows)
}

pub fn a_baseline_is_taken_from_every_row(backend: &impl Backend) {
    let (matrices, witness, rows) = deviating(backend, 5);
    let vectors = backend.evaluate(&matrices, &witness, Order::Natural, None).unwrap();
    assert!(vectors.map(|vector| backend.values(&vector)) == rows);
}
