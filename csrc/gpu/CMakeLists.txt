# Added once for each `backend`, so that the same files can be CUDA, HIP and C++.
set(library dense_emb_${backend})
set(sources
  backend.cu
  backward/gradient_norms.cu
  backward/sample_weight_gradient.cu
  backward/sort_ids.cu
  backward/sparse_rows.cu
  backward/store_rows.cu
  backward/table_gradient.cu
  backward/update_aligned_rows.cu
  backward/update_rows.cu
  checksums/row_checksums.cu
  common/bag_walk.cu
  common/descriptors.cu
  forward/id_walk.cu
  forward/pool.cu
  forward/pool_long_bags.cu
  ids/vocabulary.cu
  routing/route_ids.cu)

if(backend STREQUAL sim)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
  add_library(simulator OBJECT
    platform/sim/counts.cpp
    platform/sim/fiber.cpp
    platform/sim/runtime.cpp
    platform/sim/scheduler.cpp)
  target_compile_definitions(simulator PUBLIC DE_SIMULATOR)
  # Kernels read rows through vectors of words, as GPU compilers allow. Fibers have no shadow stack.
  target_compile_options(simulator PUBLIC
    -fno-strict-aliasing -fcf-protection=none $<$<NOT:$<BOOL:${DENSE_EMB_SANITIZE}>>:-O2>)
  add_library(${library} MODULE ${sources})
  target_link_libraries(${library} PRIVATE simulator)
  add_executable(simulator_check EXCLUDE_FROM_ALL ../../tests/native/simulator_check.cpp)
  target_link_libraries(simulator_check PRIVATE simulator)
  return()
endif()

list(APPEND sources platform/runtime.cu platform/sort.cu)
set_source_files_properties(${sources} PROPERTIES LANGUAGE ${language})
add_library(${library} MODULE ${sources})
set_target_properties(${library} PROPERTIES
  ${language}_STANDARD 17
  ${language}_VISIBILITY_PRESET hidden
  CUDA_RUNTIME_LIBRARY Static)
# Another library in the process may bring another version of the same sort kernels.
target_link_options(${library} PRIVATE
  LINKER:--no-undefined LINKER:--exclude-libs,ALL LINKER:-Bsymbolic)

if(backend STREQUAL cuda)
  list(JOIN host_flags "," host_flag_list)
  target_compile_options(${library} PRIVATE --expt-relaxed-constexpr -Xcompiler=${host_flag_list}
    $<$<BOOL:${DENSE_EMB_WERROR}>:-Werror=all-warnings>)
endif()
