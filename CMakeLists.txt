cmake_minimum_required(VERSION 3.18)
project(keras_fastnorm LANGUAGES NONE)

option(FASTNORM_WERROR "Treat warnings as errors" OFF)
option(FASTNORM_TESTS "Build the C++ tests" OFF)

# The package works without its library, so pip goes on where none can be built. A compiler that
# is there and fails is still an error, which check_language() would hide.
if(SKBUILD AND NOT CMAKE_CXX_COMPILER)
  separate_arguments(command NATIVE_COMMAND "$ENV{CXX}")
  list(POP_FRONT command named)
  unset(compiler CACHE)
  find_program(compiler NAMES ${named} NO_CMAKE_SYSTEM_PATH)
  # A bare name may be only that of the compiler that built Python.
  if(NOT compiler AND NOT IS_ABSOLUTE "${named}")
    unset(ENV{CXX})
    find_program(compiler NAMES c++ g++ clang++ NO_CMAKE_SYSTEM_PATH)
  endif()
  if(NOT compiler)
    message(WARNING "Found no C++ compiler: installing without the native route.")
    return()
  endif()
endif()
if(SKBUILD AND WIN32)
  message(WARNING "The native route needs Linux or macOS: installing without it.")
  return()
endif()
enable_language(CXX)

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
            ${src}/kernels/conv.cc ${src}/kernels/direct.cc ${src}/kernels/winograd.cc
            ${src}/kernels/depthwise.cc ${src}/kernels/thread_pool.cc ${src}/kernels/update.cc)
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
  set(baseline_isa sse2)
  add_isa(avx2 ${avx2})
  add_isa(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(baseline_isa neon)
else()
  set(baseline_isa generic)
endif()
add_isa(${baseline_isa})

# Not linked to TensorFlow, which would tie it to one release's symbol versions. The loader finds
# the C API in the running process.
add_library(fastnorm_ops MODULE ${src}/bindings/controls.cc ${src}/bindings/norm_ops.cc
            ${src}/bindings/conv_ops.cc ${src}/bindings/op.cc ${src}/bindings/update_ops.cc)
target_link_libraries(fastnorm_ops PRIVATE kernels)
if(APPLE)
  target_link_options(fastnorm_ops PRIVATE -undefined dynamic_lookup)
endif()
install(TARGETS fastnorm_ops LIBRARY DESTINATION keras_fastnorm/ops)

if(FASTNORM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
