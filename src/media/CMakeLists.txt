# Static, because distributions disagree on the interface of libjpeg.
foreach(codec jpeg png z webpdemux webp gif)
  sapwood_find_archive(SAPWOOD_${codec} ${codec})
  list(APPEND codecs ${SAPWOOD_${codec}})
endforeach()
find_package(CURL 7.85 REQUIRED)

sapwood_library(media sapwood_step sapwood_checkpoint CURL::libcurl ${codecs})
set_source_files_properties(resize.cpp PROPERTIES COMPILE_OPTIONS -O3)
