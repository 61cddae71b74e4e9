//! Saving and loading.

use std::fs;
use std::path::Path;

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use tefra::prelude::*;
use tefra::{ErrorKind, RandomState};
use tefra_tests::{device, floats, tensor};

use super::{assert_mentions, classifier, classifier_loss, contents, param, value};

fn state(tensors: &[(&str, Tensor)]) -> nn::StateDict {
    tensors.iter().cloned().collect()
}

fn names_in(folder: &Path) -> Vec<String> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn loading_and_then_saving_to_the_same_path_keeps_every_byte() {
    let folder = tempfile::tempdir().unwrap();
    let (path, original, loaded) = (folder.path().join("new/model.safetensors"), classifier(), classifier());
    original.save(&path).unwrap();
    let bytes = fs::read(&path).unwrap();
    loaded.load(&path).unwrap();
    loaded.save(&path).unwrap();
    assert_eq!((fs::read(&path).unwrap(), names_in(path.parent().unwrap())), (bytes, vec!["model.safetensors".into()]));
    assert_eq!(contents(&loaded.state_dict()), contents(&original.state_dict()));
}

#[test]
fn the_safetensors_crate_reads_every_dtype_view_and_odd_name() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let view = tensor(&[0.0, 1.0, 2.0, 3.0, 4.0, 5.0], [2, 3]).t();
    let mut saved: nn::StateDict = DType::ALL.iter().map(|&dtype| (dtype.name(), view.to_dtype(dtype))).collect();
    saved.extend([("\"\\\n</script>é", tensor(&[7.0], ())), ("empty", tensor(&[], [0, 2]))]);
    saved.set_metadata("note\"", "a\nb");
    saved.save(&path).unwrap();

    let bytes = fs::read(&path).unwrap();
    let theirs = SafeTensors::deserialize(&bytes).unwrap();
    for (name, tensor) in saved.iter() {
        let view = theirs.tensor(name).unwrap();
        assert_eq!((view.shape(), view.data()), (tensor.shape(), &tensor.to_bytes().unwrap()[..]));
        assert_eq!(view.dtype().to_string().to_lowercase(), tensor.dtype().name());
        assert_eq!((view.data().as_ptr().addr() - bytes.as_ptr().addr()) % tensor.dtype().size(), 0);
    }
    let metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap();
    assert_eq!([&metadata["tefra.version"], &metadata["format"]], ["1", "pt"]);
    let ours = nn::StateDict::load(&path, &device()).unwrap();
    assert_eq!((contents(&ours), ours.metadata("note\"")), (contents(&saved), Some("a\nb")));
}

#[test]
fn a_mismatch_lists_every_difference_and_changes_nothing() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let model = [(); 5].map(|()| param(&[1.0], 1));
    let nine = tensor(&[9.0], 1);
    let other = [
        ("0", nine.clone()),
        ("1", nine.expand(2)),
        ("2", nine.to_dtype(DType::I64)),
        ("x", nine.clone()),
        ("y", nine),
    ];
    state(&other).save(&path).unwrap();

    let want = "the tensors do not match the model: 2 missing, 2 extra, 2 misshapen
  missing: 3
  missing: 4
  extra: x
  extra: y
  misshapen: 1: expected f32[1], found f32[2]
  misshapen: 2: expected f32[1], found i64[1]";
    assert_eq!(model.load(&path).unwrap_err().to_string(), format!("{}: {want}", path.display()));
    assert_eq!(model.each_ref().map(|param| value(param)[0]), [1.0; 5]);

    let mismatch = model.load_matching(&state(&other)).unwrap();
    assert_eq!([mismatch.missing(), mismatch.extra(), mismatch.misshapen()], [["3", "4"], ["x", "y"], ["1", "2"]]);
    assert_eq!(model.each_ref().map(|param| value(param)[0]), [9.0, 1.0, 1.0, 1.0, 1.0]);
}

#[test]
fn a_tied_weight_loads_from_any_of_its_paths_if_they_agree() {
    let weight = param(&[0.0], 1);
    let (model, one, two) = ([weight.tied(), weight], tensor(&[1.0], 1), tensor(&[2.0], 1));
    assert_eq!(model.state_dict().len(), 1);
    model.load_state_dict(&state(&[("1", one.clone())])).unwrap();
    let error = model.load_state_dict(&state(&[("0", two.clone()), ("1", one)])).unwrap_err();
    assert_mentions(&error.to_string(), &["`0` and `1` differ"]);
    assert_eq!(value(&model[0]), [1.0]);
    model.load_state_dict(&state(&[("0", two.clone()), ("1", two)])).unwrap();
    assert_eq!(value(&model[0]), [2.0]);
}

#[test]
fn a_missing_or_damaged_file_is_named_and_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (path, model) = (folder.path().join("weights.safetensors"), vec![param(&[1.0, 2.0], 2)]);
    let refusal = |path: &Path| {
        let error = model.load(path).unwrap_err();
        assert_mentions(&error.to_string(), &[path.to_str().unwrap()]);
        error
    };
    assert_eq!(refusal(&path).kind(), ErrorKind::Io);
    refusal(folder.path());

    vec![param(&[3.0, 4.0], 2)].save(&path).unwrap();
    let whole = fs::read(&path).unwrap();
    let version = whole.windows(12).position(|window| window == b"version\":\"1\"").unwrap() + 10;
    let changed = |at: usize, byte: u8| [&whole[..at], &[byte], &whole[at + 1..]].concat();
    let foreign = |dtype, shape: &[usize], data| {
        safetensors::serialize([("0", TensorView::new(dtype, shape.to_vec(), data).unwrap())], None).unwrap()
    };
    let mut damaged = vec![
        (changed(whole.len() - 1, 0), "checksum"),
        (changed(version, b'2'), "format version is \"2\""),
        (changed(8, b'['), "in its header"),
        (changed(7, 1), "header claims"),
        ([&whole[..], &[0]].concat(), "8 bytes of tensors, but 9 follow"),
        (b"PK\x03\x04 and so on".to_vec(), "torch.save"),
        (b"version https".to_vec(), "Git LFS"),
        (foreign(safetensors::Dtype::F8_E5M2, &[2], &[0; 2]), "\"0\" is F8_E5M2"),
        (foreign(safetensors::Dtype::U8, &[1; 40], &[0]), "too large"),
        (foreign(safetensors::Dtype::U8, &[0, usize::MAX], &[]), "too large"),
    ];
    damaged.extend((0..whole.len()).map(|length| (whole[..length].to_vec(), "not a whole safetensors file")));
    for (bytes, cause) in damaged {
        fs::write(&path, bytes).unwrap();
        assert_mentions(&refusal(&path).to_string(), &[cause]);
    }
    assert_eq!(value(&model[0]), [1.0, 2.0]);
}

#[test]
fn a_save_that_fails_leaves_the_old_file_and_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let (path, good) = (folder.path().join("kept"), tensor(&[1.0], 1));
    fs::write(&path, "old").unwrap();
    let bad = good.index_select(0, &Tensor::from_slice(&[5_i64], 1, &device()));
    let error = state(&[("a", good.clone()), ("b", bad)]).save(&path).unwrap_err();
    assert_mentions(&error.to_string(), &["kept", "index 5"]);
    for unwritable in [folder.path(), &path.join("inside")] {
        let error = state(&[("a", good.clone())]).save(unwritable).unwrap_err();
        assert_mentions(&error.to_string(), &[unwritable.to_str().unwrap(), "cannot be written"]);
    }
    assert_eq!((fs::read(&path).unwrap(), names_in(folder.path())), (b"old".to_vec(), vec!["kept".into()]));
}

#[test]
fn a_run_resumed_from_one_file_has_the_bits_of_one_never_stopped() {
    let start = |seed| {
        tefra::seed(seed);
        (classifier(), optim::AdamW::new(optim::Warmup::new(12, optim::Cosine::new(0.1, 8))))
    };
    let ten_steps = |model: &mut nn::Sequential, optimizer: &mut optim::AdamW| {
        for _ in 0..10 {
            let gradients = classifier_loss(model, 0).backward();
            optimizer.step(model, gradients).unwrap();
        }
    };
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let (mut model, mut optimizer) = start(0);
    ten_steps(&mut model, &mut optimizer);
    let mut checkpoint = nn::StateDict::new();
    checkpoint.insert_section("model.", model.state_dict());
    checkpoint.insert_section("optimizer.", optimizer.state_dict(&model).unwrap());
    checkpoint.set_metadata("draws", RandomState::current().draws().to_string());
    checkpoint.save(&path).unwrap();
    ten_steps(&mut model, &mut optimizer);

    let (mut resumed, mut optimizer) = start(1);
    let checkpoint = nn::StateDict::load(&path, &device()).unwrap();
    resumed.load_state_dict(&checkpoint.section("model.")).unwrap();
    optimizer.load_state_dict(&resumed, &checkpoint.section("optimizer.")).unwrap();
    RandomState::new(0, checkpoint.metadata("draws").unwrap().parse().unwrap()).restore();
    ten_steps(&mut resumed, &mut optimizer);
    assert_eq!(contents(&resumed.state_dict()), contents(&model.state_dict()));
}

#[test]
fn an_optimizer_refuses_state_that_is_not_its_own() {
    let (mut model, mut optimizer) = (vec![param(&[1.0], 1)], optim::Sgd::new(1.0).momentum(0.5));
    let gradients = model[0].value().backward();
    optimizer.step(&mut model, gradients).unwrap();
    let saved = optimizer.state_dict(&model).unwrap();
    let refusal = |optimizer: &mut dyn Optimizer, model: &dyn Module, saved: &nn::StateDict| {
        optimizer.load_state_dict(model, saved).unwrap_err().to_string()
    };
    assert_mentions(&refusal(&mut optim::Adam::new(1.0), &model, &saved), &["\"Sgd\"", "\"Adam\""]);
    assert_mentions(&refusal(&mut optim::Sgd::new(1.0), &model, &saved), &["extra: 0.momentum_buffer"]);
    assert_mentions(&refusal(&mut optimizer, &model, &model.state_dict()), &["not an optimizer's state"]);
    assert_mentions(&refusal(&mut optimizer, &[param(&[1.0; 2], 2)], &saved), &["misshapen: 0.momentum_buffer"]);
    let kept = optimizer.state_dict(&model).unwrap();
    assert_eq!((optimizer.steps(), floats(kept.get("0.momentum_buffer").unwrap())), (1, vec![1.0]));
}
