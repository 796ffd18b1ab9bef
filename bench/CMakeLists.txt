# Each file here is one program, bench_<name>. It may use any library that this build has.
set(libraries)
foreach(name base format step sched ops ref cpu cuda checkpoint layers models exec tiers tokenizer
             template text store engine server)
  if(TARGET sapwood_${name})
    list(APPEND libraries sapwood_${name})
  endif()
endforeach()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(bench_${name} ${source})
  target_link_libraries(bench_${name} PRIVATE ${libraries})
endforeach()
