// The prefixes that have been computed, and where each cache group keeps them. It is a radix tree
// whose digit is a page of tokens, with a root for each prefix space. A node never splits or moves,
// and nothing recurses, so depth costs no stack.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/id.h"
#include "sched/prefix_key.h"
#include "step/plan.h"

namespace sapwood {

using NodeId = Id<struct NodeTag>;

// Where one group's page for a node is, in each tier. An invalid id means absent. In a snapshot
// group, the page is the state after the node's last token.
struct Residency {
  PageId device;
  PageId host;
};

// How far some tokens lead into the tree. It keeps nothing alive; `match` brings it up to date.
struct PrefixPath {
  std::vector<NodeId> nodes;  // the root, then one for each page; empty if the space has no root
  int64_t as_of = 0;          // nodes born later are others that reuse an id

  int pages() const { return nodes.empty() ? 0 : static_cast<int>(nodes.size()) - 1; }
  NodeId node_of_page(int index) const { return nodes[index + 1]; }
};

// A node lives as long as it has a page, a child or a pin.
class PrefixTree {
 public:
  PrefixTree(int groups, int page_tokens, int expected_nodes, bool keeps_hashes);

  // Updates a path along the same key as before, in time proportional to what has changed.
  void match(const PrefixKey& key, PrefixPath& path) const;

  // Finds or adds a root, and pins it.
  NodeId pin_root(std::string_view space);
  // Finds or adds the child for a page, and moves a pin from the parent to it.
  NodeId descend(NodeId parent, const PageLabel& label);
  NodeId parent(NodeId node) const { return nodes_[node.value].parent; }
  void pin(NodeId node) { ++nodes_[node.value].pins; }
  void unpin(NodeId node);

  // Removes the node and then its ancestors, for as long as nothing keeps them alive.
  void prune(NodeId node);
  void clear();

  Residency& residency(NodeId node, int group) {
    return residencies_[static_cast<size_t>(node.value) * groups_ + group];
  }
  const Residency& residency(NodeId node, int group) const {
    return residencies_[static_cast<size_t>(node.value) * groups_ + group];
  }

  // Of the prefix up to the node's end, in a tree that keeps hashes.
  const Digest& hash(NodeId node) const { return hashes_[node.value]; }

  // Aborts unless every node has a reason to live, and the totals are as given.
  void check_invariants(int pins, int resident_pages) const;

 private:
  struct Node {
    NodeId parent;
    // Most nodes have one child, with no content in its label. This finds it without a search.
    NodeId chain_child;
    int32_t children = 0;
    int32_t pins = 0;
    int64_t born = 0;
  };

  using Branch = std::pair<NodeId, std::vector<int32_t>>;  // a parent, and all of a label
  using Branches = std::map<Branch, NodeId>;

  static Branch branch_of(NodeId parent, const PageLabel& label);
  std::span<const TokenId> page_of(NodeId node) const;
  NodeId find_child(NodeId parent, const PageLabel& label) const;
  bool is_needed(NodeId node) const;
  NodeId add_node(NodeId parent);
  void remove_node(NodeId node);

  int groups_;
  int page_tokens_;
  bool keeps_hashes_;
  int64_t births_ = 0;
  std::vector<Node> nodes_;
  std::vector<TokenId> tokens_;         // [nodes, page_tokens]
  std::vector<Residency> residencies_;  // [nodes, groups]
  std::vector<Digest> hashes_;
  std::vector<NodeId> unused_;
  Branches branches_;  // the children that are not chain children
  std::map<NodeId, Branches::iterator> branch_entries_;
  std::map<std::string, NodeId, std::less<>> roots_;
  std::map<NodeId, std::string> spaces_;
};

}  // namespace sapwood
