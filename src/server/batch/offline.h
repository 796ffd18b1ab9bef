// Answers a batch's input file with no server.
#pragma once

#include <functional>
#include <string>

#include "engine/engine.h"
#include "server/batch/input.h"
#include "server/server.h"

namespace sapwood {

class OfflineBatch {
 public:
  using Report = std::function<void(const BatchCounts&)>;

  // Checks both paths and every line, so that a mistake shows before a model loads. Throws a
  // StartupError.
  OfflineBatch(std::string input_path, std::string output_path);

  // Writes every row, failed or not, in the order of the input. Until then the answers are in a
  // journal beside the output, from which a run of the same requests and model goes on. `report`
  // is called before the first request and often after it.
  BatchCounts run(Engine& engine, const ServerOptions& options, const Report& report) const;

 private:
  std::string journal_path() const { return output_path_ + ".journal"; }

  std::string input_path_;
  std::string output_path_;
  InputSurvey survey_;
};

}  // namespace sapwood
