sapwood_library(format sapwood_base)
# These loops see every weight of a checkpoint, so they are worth vectorizing.
set_source_files_properties(element.cpp quantized.cpp quantizer.cpp PROPERTIES COMPILE_OPTIONS -O3)
