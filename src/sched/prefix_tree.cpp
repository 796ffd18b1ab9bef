#include "sched/prefix_tree.h"

#include <algorithm>
#include <limits>

#include "base/check.h"

namespace sapwood {
namespace {

constexpr int64_t kUnborn = std::numeric_limits<int64_t>::max();

}  // namespace

PrefixTree::PrefixTree(int groups, int page_tokens, int expected_nodes, bool keeps_hashes)
    : groups_(groups), page_tokens_(page_tokens), keeps_hashes_(keeps_hashes) {
  nodes_.reserve(expected_nodes);
  tokens_.reserve(static_cast<size_t>(expected_nodes) * page_tokens);
  residencies_.reserve(static_cast<size_t>(expected_nodes) * groups);
}

void PrefixTree::match(const PrefixKey& key, PrefixPath& path) const {
  // A node outlives its descendants, so the path is intact up to its last survivor.
  while (!path.nodes.empty() && nodes_[path.nodes.back().value].born > path.as_of) {
    path.nodes.pop_back();
  }
  path.as_of = births_;
  if (path.nodes.empty()) {
    const auto root = roots_.find(key.space);
    if (root == roots_.end()) {
      return;
    }
    path.nodes.push_back(root->second);
  }
  for (int page = path.pages(); page < key.positions / page_tokens_; ++page) {
    const NodeId child = find_child(path.nodes.back(), key.label(page, page_tokens_));
    if (!child.valid()) {
      return;
    }
    path.nodes.push_back(child);
  }
}

NodeId PrefixTree::pin_root(std::string_view space) {
  NodeId& root = roots_[std::string(space)];
  if (!root.valid()) {
    root = add_node(NodeId());
    spaces_.emplace(root, space);
    if (keeps_hashes_) {
      hashes_[root.value] = hash_space(space);
    }
  }
  pin(root);
  return root;
}

NodeId PrefixTree::descend(NodeId parent, const PageLabel& label) {
  NodeId child = find_child(parent, label);
  if (!child.valid()) {
    child = add_node(parent);
    std::ranges::copy(label.tokens, &tokens_[static_cast<size_t>(child.value) * page_tokens_]);
    if (keeps_hashes_) {
      hashes_[child.value] = hash_page(hash(parent), label);
    }
    Node& above = nodes_[parent.value];
    ++above.children;
    if (above.chain_child.valid() || !label.content.empty()) {
      branch_entries_[child] = branches_.emplace(branch_of(parent, label), child).first;
    } else {
      above.chain_child = child;
    }
  }
  pin(child);
  --nodes_[parent.value].pins;
  return child;
}

void PrefixTree::unpin(NodeId node) {
  --nodes_[node.value].pins;
  prune(node);
}

void PrefixTree::prune(NodeId node) {
  while (node.valid() && !is_needed(node)) {
    const NodeId parent = nodes_[node.value].parent;
    remove_node(node);
    node = parent;
  }
}

void PrefixTree::clear() {
  nodes_.clear();
  tokens_.clear();
  residencies_.clear();
  unused_.clear();
  branches_.clear();
  branch_entries_.clear();
  roots_.clear();
  spaces_.clear();
}

PrefixTree::Branch PrefixTree::branch_of(NodeId parent, const PageLabel& label) {
  Branch branch(parent, {label.tokens.begin(), label.tokens.end()});
  branch.second.insert(branch.second.end(), label.content.begin(), label.content.end());
  return branch;
}

std::span<const TokenId> PrefixTree::page_of(NodeId node) const {
  return std::span(tokens_).subspan(static_cast<size_t>(node.value) * page_tokens_, page_tokens_);
}

NodeId PrefixTree::find_child(NodeId parent, const PageLabel& label) const {
  const Node& above = nodes_[parent.value];
  const bool has_chain = above.chain_child.valid();
  if (has_chain && label.content.empty() &&
      std::equal(label.tokens.begin(), label.tokens.end(), page_of(above.chain_child).begin())) {
    return above.chain_child;
  }
  if (above.children == (has_chain ? 1 : 0)) {
    return {};
  }
  const auto branch = branches_.find(branch_of(parent, label));
  return branch == branches_.end() ? NodeId() : branch->second;
}

bool PrefixTree::is_needed(NodeId node) const {
  bool needed = nodes_[node.value].children > 0 || nodes_[node.value].pins > 0;
  for (int group = 0; group < groups_ && !needed; ++group) {
    needed = residency(node, group).device.valid() || residency(node, group).host.valid();
  }
  return needed;
}

NodeId PrefixTree::add_node(NodeId parent) {
  if (unused_.empty()) {
    unused_.emplace_back(static_cast<int32_t>(nodes_.size()));
    nodes_.emplace_back();
    tokens_.resize(nodes_.size() * page_tokens_);
    residencies_.resize(nodes_.size() * groups_);
    hashes_.resize(keeps_hashes_ ? nodes_.size() : 0);
  }
  const NodeId node = unused_.back();
  unused_.pop_back();
  nodes_[node.value] = {.parent = parent, .born = ++births_};
  return node;
}

void PrefixTree::remove_node(NodeId node) {
  const NodeId parent = nodes_[node.value].parent;
  nodes_[node.value].born = kUnborn;
  unused_.push_back(node);
  if (!parent.valid()) {
    roots_.erase(spaces_.extract(node).mapped());
    return;
  }
  Node& above = nodes_[parent.value];
  --above.children;
  // Eviction climbs a cold branch, one node for each page that is allocated.
  if (above.parent.valid()) {
    __builtin_prefetch(&nodes_[above.parent.value]);
    __builtin_prefetch(&residency(above.parent, 0));
  }
  if (above.chain_child == node) {
    above.chain_child = NodeId();
  } else {
    branches_.erase(branch_entries_.extract(node).mapped());
  }
}

void PrefixTree::check_invariants(int pins, int resident_pages) const {
  int64_t children = 0;
  int64_t chain_children = 0;
  for (NodeId node(0); node.value < std::ssize(nodes_); ++node.value) {
    const Node& entry = nodes_[node.value];
    SAPWOOD_CHECK(is_needed(node) == (entry.born != kUnborn));
    pins -= entry.pins;
    children += entry.children;
    chain_children += entry.chain_child.valid() ? 1 : 0;
    for (int group = 0; group < groups_; ++group) {
      resident_pages -= residency(node, group).device.valid() ? 1 : 0;
      resident_pages -= residency(node, group).host.valid() ? 1 : 0;
    }
  }
  SAPWOOD_CHECK(pins == 0 && resident_pages == 0);
  SAPWOOD_CHECK(children == chain_children + std::ssize(branches_));
  SAPWOOD_CHECK(children + roots_.size() + unused_.size() == nodes_.size());
}

}  // namespace sapwood
