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

file(GLOB sources CONFIGURE_DEPENDS ${src}/*/*.cc)
list(REMOVE_ITEM sources ${src}/core/loops.cc)
add_library(common OBJECT ${sources})
# What fastnorm.h declares. It names no framework.
add_library(fastnorm SHARED $<TARGET_OBJECTS:common>)
target_link_libraries(fastnorm PRIVATE Threads::Threads)

# The inner loops are compiled once per instruction set; core/isa.cc picks one at run time.
function(add_isa name)
  add_library(loops_${name} OBJECT ${src}/core/loops.cc)
  target_compile_definitions(loops_${name} PRIVATE FASTNORM_ISA=${name})
  target_compile_options(loops_${name} PRIVATE ${ARGN})
  target_sources(fastnorm PRIVATE $<TARGET_OBJECTS:loops_${name}>)
  set(all_loops ${all_loops} $<TARGET_OBJECTS:loops_${name}> PARENT_SCOPE)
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
set(sources arena.cc call_op.cc op.cc update_ops.cc)
list(TRANSFORM sources PREPEND ${src}/bindings/tensorflow/)
add_library(fastnorm_tensorflow MODULE ${sources})
target_link_libraries(fastnorm_tensorflow PRIVATE fastnorm)
add_library(fastnorm_xla MODULE ${src}/bindings/xla/handler.cc)
target_link_libraries(fastnorm_xla PRIVATE fastnorm)
# Python looks for one name on every system.
set_target_properties(fastnorm PROPERTIES SUFFIX .so)
if(APPLE)
  target_link_options(fastnorm_tensorflow PRIVATE -undefined dynamic_lookup)
  set_target_properties(fastnorm_tensorflow fastnorm_xla PROPERTIES INSTALL_RPATH @loader_path)
else()
  # An empty stand-in, never installed, makes ours name TensorFlow's library. That then needn't be
  # in the global scope, where its LLVM would abort a later import of another, such as Triton's.
  file(CONFIGURE OUTPUT empty.cc CONTENT "")
  add_library(tensorflow_framework SHARED ${PROJECT_BINARY_DIR}/empty.cc)
  set_target_properties(tensorflow_framework PROPERTIES SOVERSION 2)
  target_link_libraries(fastnorm_tensorflow PRIVATE -Wl,--no-as-needed tensorflow_framework)
  set_target_properties(fastnorm_tensorflow fastnorm_xla PROPERTIES INSTALL_RPATH $ORIGIN)
endif()
install(TARGETS fastnorm fastnorm_tensorflow fastnorm_xla LIBRARY DESTINATION keras_fastnorm/native)

if(FASTNORM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
