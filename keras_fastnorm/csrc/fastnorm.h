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

enum { FASTNORM_FLOAT32, FASTNORM_FLOAT16, FASTNORM_BFLOAT16, FASTNORM_OTHER_DTYPE };

typedef struct {
  void* data;
  const int64_t* shape;
  int32_t rank, dtype;
} fastnorm_tensor;

/* Settings, for the whole process. */

/* How many threads work on one call, the caller's included. It starts at 1. */
void fastnorm_set_threads(int count);
int fastnorm_threads(void);
/* Runs `work(data)` on up to `threads` threads, and returns when all have, as GOMP_parallel does. */
typedef void (*fastnorm_team)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
/* Uses the host's threads in place of our own; null ends that. A forked child uses its own. */
void fastnorm_borrow_team(fastnorm_team team);
/* The instruction sets that this CPU runs, widest first; null past the last. */
const char* fastnorm_supported_isa(int index);
const char* fastnorm_isa(void);
bool fastnorm_select_isa(const char* name);

/* Batch normalization. x is float32, float16 or bfloat16, and tensors of its shape have its dtype.
 * Vectors are float32, with one entry for each channel along `axis`, which may be negative. */

/* The mean and the biased variance of each channel; NaN for an empty batch. */
int fastnorm_moments(const fastnorm_tensor* x, int axis, const fastnorm_tensor* mean,
                     const fastnorm_tensor* variance, fastnorm_error* error);

/* moving = moving * keep + batch * rate, but for channels whose statistics aren't finite. */
int fastnorm_move_statistics(const fastnorm_tensor* mean, const fastnorm_tensor* variance,
                             float keep, float rate, const fastnorm_tensor* moving_mean,
                             const fastnorm_tensor* moving_variance, fastnorm_error* error);

typedef struct {
  const fastnorm_tensor *x, *mean, *variance, *gamma, *beta;
  int axis;
  float epsilon;
  const char* activation; /* a name from norm/activations.h */
  float parameter;        /* the activation's */
} fastnorm_norm;

/* y = activation((x - mean) / sqrt(variance + epsilon) * gamma + beta + residual)
 * The residual may be null. y may be the buffer of x or of the residual. */
int fastnorm_norm_forward(const fastnorm_norm* norm, const fastnorm_tensor* residual,
                          const fastnorm_tensor* y, fastnorm_error* error);

typedef struct {
  const fastnorm_tensor* dy;
  /* The residual; or with `saved_output` y, where that alone gives the activation's slope. It is
   * null where there is no residual, or no activation, so that dy is the residual's gradient. */
  const fastnorm_tensor* saved;
  bool saved_output;
  bool batch_statistics; /* whether mean and variance are x's own */
  /* dx may be the buffer of x or `saved`, or without `saved`, that of dy. */
  const fastnorm_tensor *dx, *dgamma, *dbeta;
  const fastnorm_tensor* dresidual; /* needed with `saved`; it may be dy's buffer */
} fastnorm_norm_gradients;

int fastnorm_norm_backward(const fastnorm_norm* norm, const fastnorm_norm_gradients* gradients,
                           fastnorm_error* error);

/* 2D convolutions, in float32. x and y are [images, rows, columns, channels or filters], and the
 * weights [rows, columns, channels, filters]. A depthwise one has 1 in place of its weights'
 * filters, and takes no bias. `bias` may be null. No output may share an input's buffer. */

/* One axis: output i reads inputs i * stride - before + [0, kernel), where they exist. */
typedef struct {
  int32_t inputs, outputs, kernel, stride, before;
} fastnorm_window;

typedef struct {
  fastnorm_window rows, columns;
  bool depthwise;
} fastnorm_conv;

int fastnorm_conv_forward(const fastnorm_conv* conv, const fastnorm_tensor* x,
                          const fastnorm_tensor* weights, const fastnorm_tensor* bias,
                          const fastnorm_tensor* y, fastnorm_error* error);
int fastnorm_conv_input_gradient(const fastnorm_conv* conv, const fastnorm_tensor* dy,
                                 const fastnorm_tensor* weights, const fastnorm_tensor* dx,
                                 fastnorm_error* error);
/* `dbias` is null for a depthwise convolution, and only then. */
int fastnorm_conv_weight_gradient(const fastnorm_conv* conv, const fastnorm_tensor* x,
                                  const fastnorm_tensor* dy, const fastnorm_tensor* dweights,
                                  const fastnorm_tensor* dbias, fastnorm_error* error);

/* An optimizer's passes over many float32 variables at once, in place. */

typedef struct {
  const fastnorm_tensor* items;
  int64_t count;
} fastnorm_tensors;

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
  bool due; /* if false, the gradients are only accumulated */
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

/* Any of the above by its name, for bindings that have no code for each. core/by_name.cc tells what
 * each takes. An output that is updated in place is not among the inputs. */

typedef struct {
  const char* name;
  fastnorm_tensors inputs, outputs;
  const double* numbers;
  int64_t number_count;
  const char* text;
} fastnorm_request;

int fastnorm_call(const fastnorm_request* request, fastnorm_error* error);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
