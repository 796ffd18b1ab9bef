// Feeds the requests of batches to their routes, and their answers to the journals.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "server/batch/input.h"
#include "server/batch/journal.h"
#include "server/http/message.h"

namespace sapwood {

struct Service;

// A batch whose input has passed its survey.
struct BatchWork {
  BatchWork(std::string input_path, std::string endpoint, const std::string& journal_path,
            const std::string& id, int requests)
      : input(std::move(input_path), std::move(endpoint)), journal(journal_path, id, requests) {}

  bool is_done() const { return journal.counts().answered() == journal.counts().total; }

  BatchInput input;
  Journal journal;
  int requests_read = 0;
  std::deque<BatchRequest> put_back;  // held up by a pause or a full queue; they go first
  std::string failure;                // why it cannot go on
};

// Keeps no more requests open than the engine has slots, which is what bounds its memory. Batches
// take turns. Used by one thread, except for `interrupt`.
class BatchRunner {
 public:
  explicit BatchRunner(Service& service) : service_(service) {}

  // `work` must live until it is removed, which aborts its open requests.
  void add(BatchWork& work) { works_.push_back(&work); }
  void remove(const BatchWork& work);

  // Waits for something to happen, briefly if there is work. Then records the answers that have
  // come, and starts or withdraws requests.
  void advance();

  // Ends the wait of the present or the next `advance`.
  void interrupt();

 private:
  struct Flight {
    BatchWork* work;
    BatchRequest request;
    HttpResponse response;
  };

  std::vector<int64_t> wait_for_wakes();
  void collect(int64_t ticket);
  void withdraw_all();
  void fill_slots();
  // Returns false if the server takes no more for now.
  bool start(BatchWork& work, BatchRequest request);

  Service& service_;
  std::deque<BatchWork*> works_;  // the next to have a turn is first
  int64_t next_ticket_ = 0;

  std::mutex mutex_;
  std::condition_variable bell_;
  std::vector<int64_t> woken_tickets_;
  bool is_interrupted_ = false;

  std::map<int64_t, Flight> flights_;  // by ticket; last, since they may wake until they are gone
};

}  // namespace sapwood
