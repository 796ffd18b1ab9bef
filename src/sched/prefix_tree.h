// The prefixes that have been computed, and where each cache group keeps them. It is a radix tree
// whose digit is a page of tokens, with a root for each cache salt. A node never splits or moves,
// and nothing recurses, so depth costs no stack.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/id.h"
#include "step/plan.h"

namespace sapwood {

using NodeId = Id<struct NodeTag>;

// Where one group's page for a node is, in each tier. An invalid id means absent. In a snapshot
// group, the page is the state after the node's last token.
struct Residency {
  PageId device;
};

// How far some tokens lead into the tree. It keeps nothing alive; `match` brings it up to date.
struct PrefixPath {
  std::vector<NodeId> nodes;  // the root, then one for each page; empty if the salt has no root
  int64_t as_of = 0;          // nodes born later are others that reuse an id

  int pages() const { return nodes.empty() ? 0 : static_cast<int>(nodes.size()) - 1; }
  NodeId node_of_page(int index) const { return nodes[index + 1]; }
};

// A node lives as long as it has a page, a child or a pin.
class PrefixTree {
 public:
  PrefixTree(int groups, int page_tokens, int expected_nodes);

  // Updates a path along the same tokens as before, in time proportional to what has changed.
  void match(const std::string& salt, std::span<const TokenId> tokens, PrefixPath& path) const;

  // Finds or adds a root, and pins it.
  NodeId pin_root(const std::string& salt);
  // Finds or adds the child for a page of tokens, and moves a pin from the parent to it.
  NodeId descend(NodeId parent, std::span<const TokenId> page);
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

  // Aborts unless every node has a reason to live, and the totals are as given.
  void check_invariants(int pins, int resident_pages) const;

 private:
  struct Node {
    NodeId parent;
    NodeId chain_child;  // most nodes have one child, which this finds without a search
    int32_t children = 0;
    int32_t pins = 0;
    int64_t born = 0;
  };

  using Branch = std::pair<NodeId, std::vector<TokenId>>;

  std::span<const TokenId> page_of(NodeId node) const;
  NodeId find_child(NodeId parent, std::span<const TokenId> page) const;
  bool is_needed(NodeId node) const;
  NodeId add_node(NodeId parent);
  void remove_node(NodeId node);

  int groups_;
  int page_tokens_;
  int64_t births_ = 0;
  std::vector<Node> nodes_;
  std::vector<TokenId> tokens_;         // [nodes, page_tokens]
  std::vector<Residency> residencies_;  // [nodes, groups]
  std::vector<NodeId> unused_;
  std::map<Branch, NodeId> branches_;  // the children that are not chain children
  std::map<std::string, NodeId> roots_;
  std::map<NodeId, std::string> salts_;
};

}  // namespace sapwood
