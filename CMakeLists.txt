cmake_minimum_required(VERSION 3.18)
project(keras_fastnorm LANGUAGES CXX)

option(FASTNORM_WERROR "Treat warnings as errors" OFF)
option(FASTNORM_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

set(src ${PROJECT_SOURCE_DIR}/keras_fastnorm/csrc)
include_directories(${src})
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
if(FASTNORM_WERROR)
  add_compile_options(-Werror)
endif()

add_library(kernels STATIC ${src}/kernels/isa.cc ${src}/kernels/norm.cc
            ${src}/kernels/thread_pool.cc ${src}/kernels/update.cc)
target_link_libraries(kernels PUBLIC Threads::Threads)

# The inner loops are compiled once per instruction set; kernels/isa.cc picks one at run time.
function(add_isa name)
  add_library(loops_${name} OBJECT ${src}/kernels/loops.cc)
  target_compile_definitions(loops_${name} PRIVATE FASTNORM_ISA=${name})
  target_compile_options(loops_${name} PRIVATE ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:loops_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # GCC's generic tuning splits unaligned 256-bit accesses in two.
  set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  add_isa(sse2)
  add_isa(avx2 ${avx2})
  add_isa(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon)
else()
  add_isa(generic)
endif()

# Not linked to TensorFlow, which would tie it to one release's symbol versions. The loader finds
# the C API in the running process.
add_library(fastnorm_ops MODULE ${src}/bindings/controls.cc ${src}/bindings/norm_ops.cc
            ${src}/bindings/op.cc ${src}/bindings/update_ops.cc)
target_link_libraries(fastnorm_ops PRIVATE kernels)
if(APPLE)
  target_link_options(fastnorm_ops PRIVATE -undefined dynamic_lookup)
endif()
install(TARGETS fastnorm_ops LIBRARY DESTINATION keras_fastnorm/ops)

if(FASTNORM_TESTS)
  add_subdirectory(tests/cpp)
endif()
