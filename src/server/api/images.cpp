#include "server/api/images.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "server/api/prompts.h"

namespace sapwood {
namespace {

void read_source(Call& call, const Json& value, std::string param, ImageSources& sources) {
  const Json& url = value.is_object() ? value["url"] : value;
  if (!call.model().images) {
    call.fields.fail(param, "has an image, but this model takes only text");
  } else if (!url.is_string()) {
    call.fields.fail(param, "must give an image's URL");
  } else {
    sources.push_back({url.as_string(), std::move(param)});
  }
}

// `value` is null, a URL, {"url": ...} or a list of those.
ImageSources read_image_list(Call& call, const Json& value, const std::string& param) {
  ImageSources sources;
  if (value.is_array()) {
    for (size_t index = 0; index < value.as_array().size() && !call.fields.failed(); ++index) {
      read_source(call, value.as_array()[index], sapwood::format("{}[{}]", param, index), sources);
    }
  } else if (!value.is_null()) {
    read_source(call, value, param, sources);
  }
  return sources;
}

// Some templates of models that see drop a content that is not a list.
void wrap_text(Json& content) {
  if (content.is_string() && !content.as_string().empty()) {
    content = Json::array({Json::object({{"type", "text"}, {"text", content}})});
  }
}

// An input's images come first, unless its text says where they go.
void mark_images(const Call& call, size_t count, Json& input) {
  const std::string_view marker = call.model().images->marker();
  const Json& given = input["text"];
  if (given.is_null() ||
      (given.is_string() && given.as_string().find(marker) == std::string::npos)) {
    const std::string markers = join(std::vector(count, std::string(marker)), "");
    input.set("text", markers + (given.is_null() ? "" : given.as_string()));
  }
}

// Null unless `object` has the member.
Json* find_member(Json& object, std::string_view key) {
  return const_cast<Json*>(object.find(key));
}

// The items of a list, and else none.
std::span<Json> items_of(Json* list) {
  return list != nullptr && list->is_array() ? list->as_array() : std::span<Json>();
}

// Empty unless they are all there.
std::vector<SharedImage> await_images(Call& call, ImageSources sources) {
  if (const int limit = call.service.options.media.max_images; std::ssize(sources) > limit) {
    call.fields.fail(
        invalid("a request may have at most {} images, not {}", limit, sources.size()));
    return {};
  }
  std::shared_ptr<PendingImages>& pending = call.request.images;
  if (!pending) {
    Result<std::shared_ptr<PendingImages>> started = call.service.images->start(std::move(sources));
    if (!started) {
      call.fields.fail(started.error());
      return {};
    }
    pending = *std::move(started);
  }
  // The line of a batch has no connection to handle it again, so the batch's thread waits.
  call.postponement = call.request.is_batch_line ? nullptr : pending->watch(call.wake);
  Result<std::vector<SharedImage>> images =
      call.postponement ? invalid("the images are still loading") : pending->outcome();
  if (!images) {
    call.fields.fail(images.error());
    return {};
  }
  return *std::move(images);
}

class ImagePlacer {
 public:
  ImagePlacer(Call& call, Generation& generation)
      : call_(call),
        image_token_(call.model().images->image_token()),
        tokens_(generation.request.prompt),
        pictures_(generation.pictures) {}

  void place(std::span<const SharedImage> images, const std::string& param) {
    const int64_t marks = std::ranges::count(tokens_, image_token_);
    if (marks == std::ssize(images)) {
      expand(images, param);
    } else if (!match(images)) {
      call_.fields.fail(
          {.message = format("the prompt has {} image tokens for {} images; it needs {} for each",
                             marks, images.size(), call_.model().images->marker()),
           .param = param});
    }
  }

 private:
  void expand(std::span<const SharedImage> images, const std::string& param) {
    auto image = images.begin();
    for (const TokenId token : std::exchange(tokens_, {})) {
      if (token != image_token_) {
        tokens_.push_back(token);
        continue;
      }
      for (const auto& [text, picture] : (*image)->parts) {
        append_text(text, param);
        pictures_.push_back({static_cast<int>(tokens_.size()), picture});
        tokens_.insert(tokens_.end(), picture->tokens(), image_token_);
      }
      append_text((*image++)->closing, param);
    }
  }

  void append_text(const std::string& text, const std::string& param) {
    if (!text.empty() && require_tokenizer(call_, param)) {
      std::ranges::copy(call_.tokenizer()->encode(text, /*add_special_tokens=*/false),
                        std::back_inserter(tokens_));
    }
  }

  // Whether a client's own processor has expanded the prompt for these very images.
  bool match(std::span<const SharedImage> images) {
    auto rest = tokens_.begin();
    for (const SharedImage& image : images) {
      for (const auto& [text, picture] : image->parts) {
        rest = std::find(rest, tokens_.end(), image_token_);
        const int count = picture->tokens();
        if (tokens_.end() - rest < count || std::count(rest, rest + count, image_token_) < count) {
          return false;
        }
        pictures_.push_back({static_cast<int>(rest - tokens_.begin()), picture});
        rest += count;
      }
    }
    return std::find(rest, tokens_.end(), image_token_) == tokens_.end();
  }

  Call& call_;
  TokenId image_token_;
  std::vector<TokenId>& tokens_;
  PromptPictures& pictures_;
};

}  // namespace

std::shared_ptr<ImageLoader> open_image_loader(const MediaOptions& options,
                                               const ModelInfo& model) {
  return model.images ? std::make_shared<ImageLoader>(options, model.images) : nullptr;
}

// What is malformed is left for the template's checks to name.
ImageSources take_chat_images(Call& call) {
  ImageSources sources;
  const std::span<Json> messages = items_of(find_member(call.body, "messages"));
  for (size_t index = 0; index < messages.size(); ++index) {
    Json* content = find_member(messages[index], "content");
    if (content != nullptr && call.model().images) {
      wrap_text(*content);
    }
    const std::span<Json> parts = items_of(content);
    for (size_t place = 0; place < parts.size(); ++place) {
      Json& part = parts[place];
      if (const Json& type = part["type"]; type == Json("image_url") || type == Json("image")) {
        const Json& source = part[type.as_string()];
        read_source(call, source.is_null() ? part : source,
                    format("messages[{}].content[{}]", index, place), sources);
        part = Json::object({{"type", "image"}});
      }
    }
  }
  return sources;
}

std::vector<ImageSources> take_image_data(Call& call, size_t prompts, bool is_batch) {
  const std::string name = "image_data";
  const Json& value = call.body[name];
  std::vector<ImageSources> sources(prompts);
  if (value.is_null() || value == Json::array() || value == Json("")) {
    return sources;
  }
  if (is_batch && (!value.is_array() || value.as_array().size() != prompts)) {
    call.fields.fail(name, "must have one item for each prompt: null, an image or a list of them");
  }
  for (size_t index = 0; index < prompts && !call.fields.failed(); ++index) {
    sources[index] = is_batch ? read_image_list(call, value.as_array()[index],
                                                sapwood::format("{}[{}]", name, index))
                              : read_image_list(call, value, name);
  }
  call.body.erase(name);
  return sources;
}

std::vector<ImageSources> take_input_images(Call& call, std::string_view name) {
  Json* value = find_member(call.body, name);
  if (value == nullptr) {
    return {};
  }
  const std::span<Json> items = is_batch(*value) ? items_of(value) : std::span(value, 1);
  const std::string param(name);
  std::vector<ImageSources> own(items.size());
  for (size_t index = 0; index < items.size() && !call.fields.failed(); ++index) {
    own[index] = read_image_list(call, items[index]["image"], param);
    if (!own[index].empty()) {
      mark_images(call, own[index].size(), items[index]);
    }
  }
  std::vector<ImageSources> sources = take_image_data(call, own.size(), is_batch(*value));
  for (size_t index = 0; index < own.size(); ++index) {
    std::ranges::move(own[index], std::back_inserter(sources[index]));
  }
  return sources;
}

void add_images(Call& call, std::vector<ImageSources> sources, std::span<Prompt> prompts) {
  ImageSources all;
  for (ImageSources& list : sources) {
    for (ImageSource& source : list) {
      all.push_back({std::move(source.url), source.param});
    }
  }
  if (all.empty()) {
    return;
  }
  call.fields.refuse({"mm_processor_kwargs", "images_config"});
  if (call.fields.failed()) {
    return;
  }
  const std::vector<SharedImage> images = await_images(call, std::move(all));
  std::span<const SharedImage> rest = images;
  for (size_t index = 0; index < prompts.size() && !call.fields.failed(); ++index) {
    if (const size_t count = sources[index].size(); count > 0) {
      ImagePlacer(call, prompts[index].generation)
          .place(rest.first(count), sources[index].front().param);
      rest = rest.subspan(count);
    }
  }
}

}  // namespace sapwood
