if(NOT SAPWOOD_HAS_CUDA)
  add_library(sapwood_cuda STATIC absent.cpp)
  target_link_libraries(sapwood_cuda PUBLIC sapwood_ops)
  return()
endif()

# Only the static runtime is linked. It opens the driver, and we open cuBLASLt and NCCL, at run time.
find_library(SAPWOOD_CUDART libcudart_static.a REQUIRED
  HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib)
cmake_path(GET SAPWOOD_CUDART PARENT_PATH toolkit_libraries)

file(GLOB sources CONFIGURE_DEPENDS *.cpp kernels/*.cu)
list(FILTER sources EXCLUDE REGEX "/absent\\.cpp$")
add_library(sapwood_cuda STATIC ${sources})
target_compile_options(sapwood_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
target_compile_definitions(sapwood_cuda PRIVATE SAPWOOD_CUDA_LIBRARIES="${toolkit_libraries}")
target_include_directories(sapwood_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(sapwood_cuda PUBLIC sapwood_ops PRIVATE ${SAPWOOD_CUDART} ${CMAKE_DL_LIBS} rt)
