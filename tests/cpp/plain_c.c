/* fastnorm.h is C, and its library runs with nothing else in the process. */
#include "fastnorm.h"

int main(void) {
  float values[] = {1, 10, 3, 30}, mean[2], variance[2];
  const int64_t shape[] = {2, 2};
  const fastnorm_tensor x = {values, shape, 2, FASTNORM_FLOAT32};
  const fastnorm_tensor means = {mean, shape, 1, FASTNORM_FLOAT32};
  const fastnorm_tensor variances = {variance, shape, 1, FASTNORM_FLOAT32};
  if (fastnorm_moments(&x, -1, &means, &variances, 0) != FASTNORM_OK) return 1;
  if (fastnorm_moments(&x, 2, &means, &variances, 0) != FASTNORM_INVALID_ARGUMENT) return 2;
  return mean[0] == 2 && mean[1] == 20 && variance[0] == 1 && variance[1] == 100 ? 0 : 3;
}
