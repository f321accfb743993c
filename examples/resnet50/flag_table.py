"""The trainers' flags. `options` checks and collects their values."""

from absl import flags

from resnet50.data import choices

PRECISIONS = {"auto": "auto", "fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}

# Data and results.
flags.DEFINE_string(
    "data_dir", None, "Class folders, ImageNet TFRecords or IDX files. Without it, synthetic data."
)
choices.define_flags(__name__)
flags.DEFINE_bool("use_synthetic_data", False, "Train on synthetic data even with --data_dir.")
flags.DEFINE_string(
    "model_dir",
    None,
    "Holds the checkpoints, the model and the results; the same command resumes from it. "
    "Default: a new temporary folder.",
)
flags.DEFINE_integer("checkpoint_steps", 1000, "Steps between checkpoints.", lower_bound=1)

# The recipe.
flags.DEFINE_string(
    "batch_size", "32", "Images per step over all replicas, or 'auto' for the most that fit."
)
flags.DEFINE_integer(
    "memory_limit_mb",
    None,
    "The memory that --batch_size=auto may plan for. Default: what is available.",
    lower_bound=1,
)
flags.DEFINE_integer(
    "image_size",
    None,
    "Side of the model's input. Default: 32 for IDX and synthetic data, otherwise 224.",
    lower_bound=8,
)
flags.DEFINE_integer(
    "train_epochs",
    None,
    "Passes over the training set. Default: 90, or 1 on synthetic data.",
    lower_bound=1,
)
flags.DEFINE_integer(
    "train_steps", None, "Steps to train. With --train_epochs, the shorter wins.", lower_bound=1
)
flags.DEFINE_enum("optimizer", "sgd", ["sgd", "adam", "adamw", "rmsprop"], "The update rule.")
flags.DEFINE_float("label_smoothing", 0.0, "The share of each target spread over all classes.")
flags.DEFINE_integer(
    "seed", 0, "Seeds the weights, the shuffling and the crops.", 0, upper_bound=2**31 - 1
)

# Speed.
flags.DEFINE_bool("fastnorm", True, "Use keras_fastnorm; --nofastnorm trains on stock Keras.")
flags.DEFINE_enum("dtype", "auto", list(PRECISIONS), "Precision; fp16 and bf16 are mixed.")
flags.DEFINE_string(
    "loss_scale", None, "'dynamic' or a fixed factor. Default: dynamic for fp16, otherwise none."
)
flags.DEFINE_bool(
    "batchnorm_spatial_persistent",
    None,
    "cuDNN's persistent batch normalization, which affects only GPUs. Default: on, except in "
    "float32 without XLA.",
)
flags.DEFINE_enum(
    "data_format",
    "channels_last",
    ["channels_last", "channels_first"],
    "The layout inside the model. Its input is always channels-last.",
)
flags.DEFINE_integer("steps_per_loop", 1, "Steps run before returning to Python.", lower_bound=1)
flags.DEFINE_bool("single_l2_loss_op", False, "Compute the L2 term of all kernels in one op.")
flags.DEFINE_bool("enable_xla", False, "Compile the step with XLA. Slower on a CPU.")
flags.DEFINE_bool("run_eagerly", False, "Run the step op by op, without a graph.")

# Distribution.
flags.DEFINE_enum(
    "distribution_strategy",
    "off",
    ["off", "mirrored", "multi_worker_mirrored"],
    "One device, this machine's GPUs, or the cluster in TF_CONFIG.",
)
flags.DEFINE_integer(
    "num_gpus", None, "GPUs to use on each machine. Default: all that are visible.", lower_bound=0
)
flags.DEFINE_integer(
    "num_packs",
    None,
    "Packs that the strategy sums the gradients in. Default: TensorFlow's choice.",
    lower_bound=1,
)
flags.DEFINE_bool("sync_batchnorm", False, "Normalize by the statistics of all replicas.")

# Reporting.
flags.DEFINE_integer("log_steps", 25, "Steps between log lines.", lower_bound=1)
flags.DEFINE_bool("enable_tensorboard", False, "Write the logged figures for TensorBoard.")
flags.DEFINE_string("profile_steps", None, "Profile the steps FIRST,LAST, counted from 1.")
flags.DEFINE_integer(
    "eval_steps",
    None,
    "Steps between evaluations. Default: a tenth of the run, or more where that would be slow.",
    lower_bound=1,
)
flags.DEFINE_bool("skip_eval", False, "Do not evaluate.")
flags.DEFINE_float("min_top1", None, "Fail if the validation top-1, from 0 to 1, is lower.")
flags.DEFINE_float("min_images_per_second", None, "Fail if training is slower.")
