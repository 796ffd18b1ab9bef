if(SAPWOOD_HAS_CUDA)
  sapwood_test(cuda sapwood_cuda sapwood_exec)
  target_include_directories(cuda_test SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
endif()
