/* The native kernels' C interface. It needs no framework: a binding lends it buffers.
 *
 * Every function checks the dtypes and shapes that it is given before it writes anything. Any
 * number of threads may call at once. Tensors are dense, in row-major order. */
#ifndef FASTNORM_H
#define FASTNORM_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { FASTNORM_OK, FASTNORM_INVALID_ARGUMENT, FASTNORM_OUT_OF_MEMORY, FASTNORM_INTERNAL };

/* Filled in by a call that returns anything but FASTNORM_OK. The pointer to it may be null. */
typedef struct {
  char message[512];
} fastnorm_error;

enum {
  FASTNORM_FLOAT32,
  FASTNORM_FLOAT16,
  FASTNORM_BFLOAT16,
  FASTNORM_OTHER_DTYPE,
  FASTNORM_UINT8, /* or bool */
  FASTNORM_INT32  /* or uint32 */
};

typedef struct {
  void* data;
  const int64_t* shape;
  int32_t rank, dtype;
} fastnorm_tensor;

/* `kink_slopes` are the derivatives exactly at the lower and at the upper kink, on which frameworks
 * differ. The kinks lie at 0 for leaky_relu, at 0 and the cap for capped_relu, and at -3 and 3 for
 * hard_silu. Other activations ignore them: relu has a slope of 0 at 0 in every framework. */
typedef struct {
  const char* name; /* from norm/activations.h */
  float parameter;  /* capped_relu's cap, or leaky_relu's negative slope */
  float kink_slopes[2];
} fastnorm_activation;

/* Settings, for the whole process. */

/* How many threads work on one call, the caller's included. It starts at 1. */
void fastnorm_set_threads(int count);
int fastnorm_threads(void);
/* Runs `work(data)` on up to `threads` threads, and returns when all have, as GOMP_parallel does.
 */
typedef void (*fastnorm_team)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
/* Uses the host's threads in place of our own; null ends that. A forked child uses its own. */
void fastnorm_borrow_team(fastnorm_team team);
/* The instruction sets that this CPU runs, widest first; null past the last. */
const char* fastnorm_supported_isa(int index);
const char* fastnorm_isa(void);
bool fastnorm_select_isa(const char* name);
/* The names of the bfloat16 microkernels (tiles) that this CPU runs, the fastest first; null past
 * the last. Those whose names end in "_stand_in" are slow emulations, for tests. */
const char* fastnorm_supported_tile(int index);
/* While a watcher is set, each parallel job runs on the caller's thread, and the watcher gets the
 * time of each of its tasks. That tells how evenly any number of threads would share it. */
typedef void (*fastnorm_watcher)(const double* seconds, int64_t count);
void fastnorm_watch_tasks(fastnorm_watcher watcher);

/* Batch normalization. x is float32, float16 or bfloat16, and tensors of its shape have its dtype.
 * Vectors are float32, with one entry for each channel along `axis`, which may be negative. */

/* The mean and the biased variance of each channel; NaN for an empty batch. */
int fastnorm_moments(const fastnorm_tensor* x, int axis, const fastnorm_tensor* mean,
                     const fastnorm_tensor* variance, fastnorm_error* error);

/* moving = moving * keep + batch * rate, except in channels whose statistics aren't finite. */
int fastnorm_move_statistics(const fastnorm_tensor* mean, const fastnorm_tensor* variance,
                             float keep, float rate, const fastnorm_tensor* moving_mean,
                             const fastnorm_tensor* moving_variance, fastnorm_error* error);

typedef struct {
  const fastnorm_tensor *x, *mean, *variance, *gamma, *beta;
  int axis;
  float epsilon;
  fastnorm_activation activation;
} fastnorm_norm;

/* y = activation((x - mean) / sqrt(variance + epsilon) * gamma + beta + residual)
 * The residual may be null. y may be the buffer of x or of the residual. */
int fastnorm_norm_forward(const fastnorm_norm* norm, const fastnorm_tensor* residual,
                          const fastnorm_tensor* y, fastnorm_error* error);

typedef struct {
  const fastnorm_tensor* dy;
  /* The residual; or with `saved_output`, y, which must give the activation's slope. Null without a
   * residual, and also without an activation, since dy is then the residual's gradient. */
  const fastnorm_tensor* saved;
  bool saved_output;
  bool batch_statistics; /* whether mean and variance are x's own */
  /* dx may be the buffer of x or `saved`, or without `saved`, that of dy. */
  const fastnorm_tensor *dx, *dgamma, *dbeta;
  const fastnorm_tensor* dresidual; /* needed with `saved`; it may be dy's buffer */
} fastnorm_norm_gradients;

int fastnorm_norm_backward(const fastnorm_norm* norm, const fastnorm_norm_gradients* gradients,
                           fastnorm_error* error);

/* An activation by itself, and dx = dy * activation'(x). dx may be dy's buffer. */
int fastnorm_activate(fastnorm_activation activation, const fastnorm_tensor* x,
                      const fastnorm_tensor* y, fastnorm_error* error);
int fastnorm_activate_backward(fastnorm_activation activation, const fastnorm_tensor* x,
                               const fastnorm_tensor* dy, const fastnorm_tensor* dx,
                               fastnorm_error* error);

/* Layer, RMS and group norms, with dtypes as above. With 0 `groups`, each row of gamma's size is
 * normalized, about its mean if `centered` and else about zero. Otherwise x is [samples, ...,
 * channels], and each group of a sample's channels is. `statistics` is [rows or groups, 2]. */

typedef struct {
  const fastnorm_tensor *x, *gamma, *beta;
  const fastnorm_tensor* residual;   /* or null */
  const fastnorm_tensor* statistics; /* written forward, and read backward */
  int groups;
  bool centered;
  float epsilon;
  fastnorm_activation activation;
} fastnorm_sample_norm;

/* y = activation(normalized(x + addend) * gamma + beta + residual), and sum = x + addend.
 * `addend` and `sum` may both be null. */
int fastnorm_sample_norm_forward(const fastnorm_sample_norm* norm, const fastnorm_tensor* addend,
                                 const fastnorm_tensor* sum, const fastnorm_tensor* y,
                                 fastnorm_error* error);

typedef struct {
  const fastnorm_tensor* dy;
  const fastnorm_tensor* skip; /* added to dx, unless it is null */
  const fastnorm_tensor *dx, *dgamma, *dbeta;
  const fastnorm_tensor* dresidual; /* needed with a residual */
} fastnorm_sample_gradients;

/* If the forward pass had an addend, pass its `sum` as the norm's x. */
int fastnorm_sample_norm_backward(const fastnorm_sample_norm* norm,
                                  const fastnorm_sample_gradients* gradients,
                                  fastnorm_error* error);

/* The kernels below are for float32 images, [count, up to 3 axes, channels]. No output may share
 * an input's buffer. A `skip` is another gradient of x, which is added to dx; it may be null. */

/* activation(norm(x) + residual). The residual may be null, and so may all four vectors together.
 * An activation with no name is linear. */
typedef struct {
  const fastnorm_tensor *mean, *variance, *gamma, *beta, *residual;
  float epsilon;
  fastnorm_activation activation;
} fastnorm_elementwise;

/* An input that is elementwise(x) * gate, and is never materialized. The gate is [count, channels],
 * or has x's shape, or is null. */
typedef struct {
  const fastnorm_tensor *x, *gate;
  fastnorm_elementwise elementwise;
} fastnorm_prologue;

/* Materializes a prologue's result in y. */
int fastnorm_read(const fastnorm_prologue* x, const fastnorm_tensor* y, fastnorm_error* error);
/* The gradients of y = x * gate. */
int fastnorm_gate_backward(const fastnorm_prologue* x, const fastnorm_tensor* gate,
                           const fastnorm_tensor* dy, const fastnorm_tensor* dx,
                           const fastnorm_tensor* dgate, fastnorm_error* error);

/* Each image's mean; y is [count, channels]. */
int fastnorm_mean_forward(const fastnorm_prologue* x, const fastnorm_tensor* y,
                          fastnorm_error* error);
int fastnorm_mean_backward(const fastnorm_tensor* dy, const fastnorm_tensor* skip,
                           const fastnorm_tensor* dx, fastnorm_error* error);

/* One axis of a window. `before` and `after` are explicit zero padding. If y's size needs more
 * padding, half of that, rounded down, goes before. */
typedef struct {
  int32_t kernel, stride, dilation, before, after;
} fastnorm_axis;

/* A pool treats explicit zeros as inputs, and ignores the further padding. It takes the maximum if
 * it is given `choices`, and else the average. `choices` is uint8 in y's shape, and holds the index
 * in its window of each first maximum, or of a NaN; so a window has at most 256 elements. */
int fastnorm_pool_forward(const fastnorm_axis axes[3], const fastnorm_prologue* x,
                          const fastnorm_tensor* y, const fastnorm_tensor* choices,
                          fastnorm_error* error);
int fastnorm_pool_backward(const fastnorm_axis axes[3], const fastnorm_tensor* dy,
                           const fastnorm_tensor* choices, const fastnorm_tensor* skip,
                           const fastnorm_tensor* dx, fastnorm_error* error);

/* Layouts of the weights. The plain one is [the kernel's axes, channels of a group, filters]. */
enum {
  FASTNORM_PLAIN,
  FASTNORM_DEPTHWISE,  /* [axes, channels, filters for each] */
  FASTNORM_TRANSPOSED, /* [axes, filters, channels]; the axes are those of a convolution of y */
  FASTNORM_MATRIX      /* [channels, filters], for x of any rank; it has no axes */
};

/* A cache of the packed form of one weight tensor, which must then never change or move. Calls may
 * share it, even concurrently. fastnorm_new_panels returns null if there is no memory. */
typedef struct fastnorm_panels fastnorm_panels;
fastnorm_panels* fastnorm_new_panels(void);
void fastnorm_delete_panels(fastnorm_panels* panels);

/* No axis may have both a stride and a dilation. */
typedef struct {
  fastnorm_axis axes[3];
  int32_t layout;
  /* A name from fastnorm_supported_tile, which lets products round their operands to bfloat16. Null
   * or empty for float32. */
  const char* tile;
  fastnorm_panels* panels; /* or null, to pack the weights in each call */
} fastnorm_conv;

/* y = elementwise(convolution + bias), and y's mean and variance. Each pointer may be null, but
 * `mean` and `variance` only together. */
typedef struct {
  const fastnorm_tensor* bias;
  fastnorm_elementwise elementwise;
  const fastnorm_tensor *mean, *variance;
} fastnorm_epilogue;

int fastnorm_conv_forward(const fastnorm_conv* conv, const fastnorm_prologue* x,
                          const fastnorm_tensor* weights, const fastnorm_epilogue* epilogue,
                          const fastnorm_tensor* y, fastnorm_error* error);
int fastnorm_conv_input_gradient(const fastnorm_conv* conv, const fastnorm_tensor* dy,
                                 const fastnorm_tensor* weights, const fastnorm_tensor* skip,
                                 const fastnorm_tensor* dx, fastnorm_error* error);
/* `dbias` may be null. */
int fastnorm_conv_weight_gradient(const fastnorm_conv* conv, const fastnorm_prologue* x,
                                  const fastnorm_tensor* dy, const fastnorm_tensor* dweights,
                                  const fastnorm_tensor* dbias, fastnorm_error* error);

/* A dropout mask, as a framework draws it. The generator is "philox" for TensorFlow's and
 * "threefry" for JAX's, and then the state is a seed of two int32. With "bits" it is uint8, and has
 * a bit for each element, the lowest first. `keep` is 1 - rate, rounded once. */
typedef struct {
  const fastnorm_tensor* state;
  const char* generator;
  float rate, keep;
} fastnorm_noise;

/* y = (kept ? x / keep : 0) + residual. The residual may be null. */
int fastnorm_dropout(const fastnorm_prologue* x, const fastnorm_noise* noise,
                     const fastnorm_tensor* residual, const fastnorm_tensor* y,
                     fastnorm_error* error);

/* y = dropout(softmax(seen ? q k^T * scale + bias : fill)) v, for float32. The scores are [batch,
 * heads, queries, keys], and are never materialized. A key is seen if no mask rules it out, and if
 * it is `causal`, only up to the query's own index. */
typedef struct {
  /* [batch, tokens, heads, width]. Consecutive heads of q may share one head of k and v. */
  const fastnorm_tensor *q, *k, *v;
  /* For packed QKV, k and v are null, q is [batch, tokens, all three concatenated], and so is dq.
   * `split` then holds q's heads, k's heads, k's width and v's width. */
  int32_t split[4];
  const fastnorm_tensor *bias, *masks[4]; /* each broadcasts to the scores, or is null */
  fastnorm_noise noise;                   /* with a null state for no dropout */
  float scale, fill;
  bool causal;
  bool zeroes_unseen; /* whether unseen keys get a weight of 0 even where no key is seen */
} fastnorm_attention;

int fastnorm_attention_forward(const fastnorm_attention* attention, const fastnorm_tensor* y,
                               fastnorm_error* error);
int fastnorm_attention_backward(const fastnorm_attention* attention, const fastnorm_tensor* dy,
                                const fastnorm_tensor* dq, const fastnorm_tensor* dk,
                                const fastnorm_tensor* dv, fastnorm_error* error);
/* The gradient of a bias that has the scores' whole shape. */
int fastnorm_attention_score_gradient(const fastnorm_attention* attention,
                                      const fastnorm_tensor* dy, const fastnorm_tensor* dscores,
                                      fastnorm_error* error);

/* The sparse cross-entropy of the logits x * weights + bias, which are never materialized. All is
 * float32. y is [the labels' shape, 2], and holds each loss and the first likeliest class. */
typedef struct {
  const fastnorm_tensor *x, *weights, *bias; /* the bias may be null */
  const fastnorm_tensor* labels;             /* in x's shape without its last axis */
  bool transposed;                           /* whether the weights are [classes, width] */
  bool skips_other_labels; /* whether an out-of-range label has a loss of 0, or is an error */
  float least, most;       /* a loss is clipped to these */
} fastnorm_head;

/* Each may be null. */
typedef struct {
  const fastnorm_tensor *dx, *dweights, *dbias;
} fastnorm_head_gradients;

/* Gradients computed ahead in the forward pass: those of the sum of the losses times `factors`. */
typedef struct {
  const fastnorm_tensor* factors;
  fastnorm_head_gradients gradients;
} fastnorm_head_guess;

/* Computes y, and fills `guess` for these `factors`, which have the labels' shape. */
int fastnorm_head_forward(const fastnorm_head* head, const fastnorm_tensor* factors,
                          const fastnorm_tensor* y, const fastnorm_head_guess* guess,
                          fastnorm_error* error);
/* Scales the guess if the losses' part of dy is a multiple of its factors, and else computes the
 * logits again. A gradient may be the buffer of its guess. */
int fastnorm_head_backward(const fastnorm_head* head, const fastnorm_tensor* dy,
                           const fastnorm_head_guess* guess,
                           const fastnorm_head_gradients* gradients, fastnorm_error* error);

/* What a masked step gives: zeros, the step before's output, or the hidden state. The last two
 * differ only until the first step that is not masked. */
enum { FASTNORM_MASKED_ZEROS, FASTNORM_MASKED_REPEATS, FASTNORM_MASKED_STATE };

/* An LSTM if there is a carry `c`, and else a GRU. All but the mask is float32. With s = (h *
 * factors) weights + bias, and with the gates in Keras' order, a step is
 *
 *   LSTM: i, f, o = sigmoid(x + s); c = f c + i activation(x + s); h = o activation(c)
 *   GRU:  z, r = sigmoid(x + s); h = z h + (1 - z) activation(x + r s)
 *
 * Without `reset_after`, a GRU's r scales the h in its third s instead. A masked step leaves the
 * states as they are. y is [batch, rows, units]: the outputs in the order of their steps, and then
 * the last h and c. */
typedef struct {
  const fastnorm_tensor* x;              /* [batch, steps, gates * units], the inputs' product */
  const fastnorm_tensor *weights, *bias; /* the bias may be null */
  const fastnorm_tensor *h, *c;          /* [batch, units], before the first step */
  const fastnorm_tensor* mask;           /* [batch, steps], or null */
  const fastnorm_tensor* factors;        /* [gates, batch, units] for dropout, or null */
  bool relu;                             /* or else tanh */
  bool reset_after, backwards;
  bool sequences; /* whether y has every step's output, or only the last one's */
  bool states;    /* whether y has the states */
  int32_t masked_output;
} fastnorm_recurrent;

/* `trace` saves the gates: [batch, steps, (gates + 2) * units]. It may be null in inference. */
int fastnorm_recurrent_forward(const fastnorm_recurrent* layer, const fastnorm_tensor* y,
                               const fastnorm_tensor* trace, fastnorm_error* error);
/* For a GRU, `dc` is ignored. */
int fastnorm_recurrent_backward(const fastnorm_recurrent* layer, const fastnorm_tensor* trace,
                                const fastnorm_tensor* dy, const fastnorm_tensor* dx,
                                const fastnorm_tensor* dh, const fastnorm_tensor* dc,
                                fastnorm_error* error);
/* `dx` is the result of fastnorm_recurrent_backward. `dbias` may be null. */
int fastnorm_recurrent_weight_gradient(const fastnorm_recurrent* layer,
                                       const fastnorm_tensor* trace, const fastnorm_tensor* dx,
                                       const fastnorm_tensor* dweights,
                                       const fastnorm_tensor* dbias, fastnorm_error* error);

/* An optimizer's passes over many float32 variables at once, in place. */

typedef struct {
  const fastnorm_tensor* items;
  int64_t count;
} fastnorm_tensors;

/* A sparse gradient is a slice for each of these rows of its variable. Rows may repeat, and
 * negative ones are dropped. */
typedef struct {
  bool sparse;
  const int64_t* indices;
  int64_t count;
} fastnorm_rows;

typedef struct {
  const char* rule; /* a name from update/rules.h */
  const float* coefficients;
  int64_t coefficient_count;
  float learning_rate, loss_scale, weight_decay;
  const char* decays;   /* for each variable, '1' if weight decay applies, and else '0' */
  const char* clipping; /* "none", "value", "norm" or "global_norm" */
  float clip;
  float other_squares; /* of gradients that count toward the global norm but aren't here */
  int accumulation_steps;
  bool due;                  /* if false, the gradients are only accumulated */
  const fastnorm_rows* rows; /* one for each variable; or null, if all gradients are dense */
} fastnorm_step;

/* Unscales, accumulates, clips, decays and updates. `state` holds the rule's slots, list after
 * list, and then the accumulators if there are several accumulation steps. `clip_factor` gets the
 * factor by which the global norm scaled the gradients. */
int fastnorm_update(const fastnorm_step* step, fastnorm_tensors variables, fastnorm_tensors state,
                    fastnorm_tensors gradients, float* clip_factor, fastnorm_error* error);

/* Moves the averages toward the variables, and overwrites the variables with them if asked. */
int fastnorm_average(fastnorm_tensors variables, fastnorm_tensors averages, float momentum,
                     bool overwrite, fastnorm_error* error);

int fastnorm_all_finite(fastnorm_tensors gradients, bool* finite, fastnorm_error* error);

/* Calls any kernel above by its name, so that a binding needs no code for each. Each folder's
 * launches.cc lists what its kernels take. */

/* An attribute's data is `count` of int64_t, `count` of double, or one C string. */
enum { FASTNORM_INTEGERS, FASTNORM_FLOATS, FASTNORM_STRING };

/* A scalar is a list of one, and a flag is an integer. Integers may stand for floats. */
typedef struct {
  const char* name;
  int32_t type;
  int64_t count;
  const void* data;
} fastnorm_attribute;

typedef struct {
  const char* kernel;
  fastnorm_tensors inputs, outputs;     /* a tensor updated in place is only among the outputs */
  const fastnorm_attribute* attributes; /* in any order; a kernel ignores those it doesn't know */
  int64_t attribute_count;
  uint32_t absent; /* bit i is set if the kernel's input i is left out of `inputs` */
} fastnorm_launch;

int fastnorm_launch_kernel(const fastnorm_launch* launch, fastnorm_error* error);

/* A launch that any number of callers can make at once, each with buffers of its own. */
typedef struct {
  fastnorm_launch launch;
  /* For each input and then each output: the index of the caller's buffer in which it lies, with
   * `data` as the offset in bytes; or -1 if `data` is an address. */
  const int32_t* buffers;
  fastnorm_panels* panels; /* for a convolution's weights, or null */
} fastnorm_planned_launch;

/* Runs the launches in order, and stops at the first that fails. */
int fastnorm_launch_all(const fastnorm_planned_launch* launches, int64_t count,
                        void* const* buffers, fastnorm_error* error);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
