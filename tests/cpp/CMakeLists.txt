# The shared library hides all but fastnorm.h.
add_library(kernels STATIC $<TARGET_OBJECTS:common> ${all_loops})
target_link_libraries(kernels PUBLIC Threads::Threads)

file(GLOB cases CONFIGURE_DEPENDS *.cc)
add_library(cases OBJECT ${cases})
# They are slow to optimize, and the kernels are what is under test.
target_compile_options(cases PRIVATE -O1)

add_executable(kernel_tests $<TARGET_OBJECTS:cases>)
target_link_libraries(kernel_tests PRIVATE kernels)
add_test(NAME kernels COMMAND kernel_tests)

# A program in plain C, linked to the shared library alone.
enable_language(C)
add_executable(plain_c plain_c.c)
target_link_libraries(plain_c PRIVATE fastnorm)
add_test(NAME plain_c COMMAND plain_c)

# AVX-512's width on any CPU. These loops take the baseline set's name, so the linker finds them
# before the library's.
add_library(loops_16_lanes OBJECT ${src}/core/loops.cc)
target_compile_definitions(loops_16_lanes PRIVATE FASTNORM_ISA=${baseline_isa}
                           FASTNORM_EMULATE_16_LANES)
target_compile_options(loops_16_lanes PRIVATE -Og -Wno-psabi)
add_executable(kernel_tests_16_lanes $<TARGET_OBJECTS:cases> $<TARGET_OBJECTS:loops_16_lanes>)
target_link_libraries(kernel_tests_16_lanes PRIVATE kernels)
add_test(NAME 16_lanes COMMAND kernel_tests_16_lanes ${baseline_isa})

set_tests_properties(kernels 16_lanes PROPERTIES TIMEOUT 900)
# Both tools abort when the child of a threaded process starts a thread.
if(CMAKE_CROSSCOMPILING_EMULATOR OR CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
  set_tests_properties(kernels PROPERTIES
                       ENVIRONMENT FASTNORM_SKIP=a_child_forked_in_mid_job_has_workers_of_its_own)
endif()
