// How a chat request reaches a template, and how a checkpoint's template is found.
#include "text/template/chat_template.h"

#include <gtest/gtest.h>

#include <thread>

#include "support/startup.h"

namespace sapwood {
namespace {

constexpr std::string_view kPlain =
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}";
constexpr std::string_view kHello = R"("messages": [{"role": "user", "content": "Hi"}])";
constexpr std::string_view kTools = R"("tools": [{"type": "function", "function": {"name": "f"}}])";

Json request_of(std::string_view members) {
  return *Json::parse(format("{{{}}}", members));
}

// The prompt, or "param: message".
std::string outcome(std::string_view source, std::string_view members) {
  const TemporaryFolder folder;
  const auto chat = ChatTemplate::load(folder.path(), folder.write("given.jinja", source));
  const Result<std::string> prompt = chat->render(request_of(members));
  return prompt ? *prompt : format("{}: {}", prompt.error().param, prompt.error().message);
}

std::string messages(std::string_view list) {
  return format(R"("messages": [{}])", list);
}

std::string hello_and(std::string_view members) {
  return format("{}, {}", kHello, members);
}

std::string call_with(std::string_view arguments) {
  return messages(format(
      R"({{"role": "assistant", "content": null,
           "tool_calls": [{{"function": {{"name": "f", "arguments": {}}}}}]}})",
      arguments));
}

TEST(ChatRequest, ABadFieldIsNamed) {
  const std::pair<std::string, const char*> cases[] = {
      {"", "messages: messages is required"},
      {R"("messages": "Hi")", "messages: messages must be a list, not a string"},
      {messages(""), "messages: messages must hold at least one"},
      {messages("3"), "messages[0]: messages[0] must be an object"},
      {messages(R"({"content": "a"})"), "messages[0].role: "},
      {messages(R"({"role": "wizard", "content": "a"})"), "messages[0].role: "},
      {messages(R"({"role": "user", "content": null})"), "messages[0].content: "},
      {messages(R"({"role": "tool", "content": 3})"), "messages[0].content: "},
      {messages(R"({"role": "user", "content": [{"type": "text"}]})"),
       "messages[0].content[0].text: "},
      {messages(R"({"role": "user", "content": [{"type": "image_url"}]})"),
       "messages[0].content[0]: messages[0].content[0] is of type 'image_url'"},
      {messages(R"({"role": "assistant", "tool_calls": {}})"), "messages[0].tool_calls: "},
      {messages(R"({"role": "assistant", "tool_calls": [{}]})"),
       "messages[0].tool_calls[0].function: "},
      {call_with("3"), "messages[0].tool_calls[0].function.arguments: "},
      {hello_and(R"("tools": [{"function": {}}])"), "tools[0].function.name: "},
      {hello_and(R"("tools": [{"type": "search"}])"), "tools[0].type: "},
      {hello_and(R"("tool_choice": "always")"), "tool_choice: "},
      {hello_and(R"("tool_choice": "required")"), "tool_choice: "},
      {hello_and(format(R"({}, "tool_choice": {{"function": {{"name": "g"}}}})", kTools)),
       "tool_choice.function.name: "},
      {hello_and(R"("reasoning_effort": "some")"), "reasoning_effort: "},
      {hello_and(R"("chat_template_kwargs": [])"), "chat_template_kwargs: "},
      {hello_and(R"("chat_template_kwargs": {"messages": 1})"), "chat_template_kwargs.messages: "},
      {hello_and(R"("add_generation_prompt": 1)"), "add_generation_prompt: "},
      {hello_and(R"("continue_final_message": true, "add_generation_prompt": true)"),
       "continue_final_message: "},
  };
  for (const auto& [members, start] : cases) {
    EXPECT_EQ(outcome(kPlain, members).substr(0, std::string_view(start).size()), start);
  }
}

TEST(ChatRequest, NullAndEmptyMeanAbsent) {
  EXPECT_EQ(outcome("{{ messages, tools, add_generation_prompt, reasoning_effort is defined }}", R"(
      "messages": [{"role": "assistant", "content": "a", "tool_calls": [], "refusal": null}],
      "tools": [], "tool_choice": null, "chat_template_kwargs": null, "reasoning_effort": null,
      "add_generation_prompt": null, "continue_final_message": null)"),
            "([{'role': 'assistant', 'content': 'a'}], None, True, False)");
  EXPECT_EQ(outcome("{{ tools[0].function | tojson }}", hello_and(R"("tools": [{"function":
                {"parameters": {"default": null}, "strict": null, "name": "f"}}])")),
            R"({"parameters": {"default": null}, "name": "f"})");
}

TEST(ChatRequest, TextPartsAreJoinedUnlessTheTemplateReadsThem) {
  constexpr std::string_view kReadsUserParts =
      "{% for m in messages %}{% if m.role == 'user' and m.content is not string %}"
      "{{ m.content | join('+', 'text') }}{% else %}{{ m.content }}{% endif %}{% endfor %}";
  for (const std::string_view role : {"system", "developer", "user", "assistant", "tool"}) {
    const std::string request = messages(format(
        R"({{"role": "{}", "content": [{{"type": "text", "text": "a"}},
                                       {{"type": "text", "text": "b"}}]}})",
        role));
    EXPECT_EQ(outcome("{{ messages | map(attribute='content') | join }}", request), "a\nb");
    EXPECT_EQ(outcome("{{ messages[0].content | tojson }}", request), R"("a\nb")");
    EXPECT_EQ(outcome(kReadsUserParts, request), role == "user" ? "a+b" : "a\nb");
  }
}

TEST(ChatRequest, RolesBeyondTheStandardNeedATemplateThatNamesThem) {
  const std::string knowing = format("{}{{% set own = ['developer', 'ipython'] %}}", kPlain);
  const std::string developer = messages(R"({"role": "developer", "content": "a"})");
  EXPECT_EQ(outcome(kPlain, developer), "<system>a");
  EXPECT_EQ(outcome(knowing, developer), "<developer>a");
  EXPECT_EQ(outcome(knowing, messages(R"({"role": "ipython", "content": "a"})")), "<ipython>a");
}

TEST(ChatRequest, ToolArgumentsBecomeObjects) {
  constexpr std::string_view kSource = "{{ [messages[0].tool_calls[0].function.arguments] }}";
  EXPECT_EQ(outcome(kSource, call_with(R"("{\"b\": 1.0, \"a\": null}")")),
            "[{'b': 1.0, 'a': None}]");
  EXPECT_EQ(outcome(kSource, call_with(R"({"a": 1})")), "[{'a': 1}]");
  for (const char* nothing : {R"("")", R"(" ")", R"("null")", "null"}) {
    EXPECT_EQ(outcome(kSource, call_with(nothing)), "[{}]");
  }
  EXPECT_EQ(outcome(kSource, call_with(R"("{\"cut")")), R"(['{"cut'])");
}

TEST(ChatRequest, ATemplateThatTripsOverAValidRequestGetsAnotherForm) {
  const std::string call = call_with(R"("{\"a\":1}")");
  EXPECT_EQ(outcome("{{ messages[0].content is defined }}", call), "False");
  EXPECT_EQ(outcome("{{ '<' + messages[0].content + '>' }}", call), "<>");
  EXPECT_EQ(outcome("{{ '' + messages[0].tool_calls[0].function.arguments }}", call),
            R"({"a": 1})");
  EXPECT_EQ(outcome("{{ tools | length }}", kHello), "0");
  EXPECT_EQ(outcome("{{ '#' + tools[0].function.description }}", hello_and(kTools)), "#");
  EXPECT_EQ(
      outcome("\n{{ messages[0].content + 1 }}", call),
      "messages: the chat template fails on line 2: 'dict object' has no attribute 'content'");
}

TEST(ChatRequest, ARaisedExceptionIsAnError) {
  EXPECT_EQ(outcome("a{{ raise_exception('no ' ~ messages[0].role) }}", kHello),
            "messages: the chat template refuses the request: no user");
}

TEST(ChatRequest, ToolChoiceNoneHidesTheTools) {
  EXPECT_EQ(outcome("{{ tools }}", hello_and(format(R"({}, "tool_choice": "none")", kTools))),
            "None");
  EXPECT_EQ(
      outcome("{{ tools | length }}", hello_and(format(R"({}, "tool_choice": "auto")", kTools))),
      "1");
}

TEST(ChatRequest, TheRequestsOwnVariablesWinOverReasoningEffort) {
  constexpr std::string_view kSource = "{{ reasoning_effort }} {{ enable_thinking }}";
  EXPECT_EQ(outcome(kSource, hello_and(R"("reasoning_effort": "low")")), "low ");
  EXPECT_EQ(outcome(kSource, hello_and(R"("reasoning_effort": "none")")), "none False");
  EXPECT_EQ(outcome(kSource, hello_and(R"("reasoning_effort": "none",
                                          "chat_template_kwargs": {"enable_thinking": true})")),
            "none True");
}

TEST(ChatRequest, ContinuingNeedsTextThatTheTemplateKeeps) {
  constexpr std::string_view kContinue = R"("continue_final_message": true)";
  EXPECT_EQ(outcome(format("{}<end>", kPlain), hello_and(kContinue)), "<user>Hi");
  EXPECT_TRUE(outcome("nothing", hello_and(kContinue)).ends_with("text of the final message"));
  EXPECT_TRUE(
      outcome(kPlain, format("{}, {}", call_with("null"), kContinue)).ends_with("no content"));
}

std::string own_prompt(const TemporaryFolder& folder) {
  return *ChatTemplate::load(folder.path(), {})->render(request_of(kHello));
}

TEST(ChatTemplateFiles, EachPlaceWinsOverTheOnesBefore) {
  const TemporaryFolder folder;
  EXPECT_EQ(ChatTemplate::load(folder.path(), {}), nullptr);
  folder.write("chat_template.json", R"({"chat_template": "processor"})");
  EXPECT_EQ(own_prompt(folder), "processor");
  folder.write("tokenizer_config.json", R"({"chat_template": "config"})");
  EXPECT_EQ(own_prompt(folder), "config");
  folder.write("chat_template.jinja", "file");
  EXPECT_EQ(own_prompt(folder), "file");
}

TEST(ChatTemplateFiles, FilesFromWindowsGiveTheSamePrompt) {
  using namespace std::string_view_literals;
  const TemporaryFolder folder;
  for (const auto bytes : {"\xef\xbb\xbfx\r\ny\r\n"sv, "\xff\xfex\0\r\0\n\0y\0"sv}) {
    folder.write("chat_template.jinja", bytes);
    EXPECT_EQ(own_prompt(folder), "x\ny");
  }
}

TEST(ChatTemplateFiles, ABrokenTemplateIsNeverReplaced) {
  const TemporaryFolder folder;
  const auto load = [&] { ChatTemplate::load(folder.path(), {}); };
  folder.write("tokenizer_config.json", R"({"chat_template": [{"name": "rag", "template": ""}]})");
  EXPECT_TRUE(refuses(load, {"tokenizer_config.json", "'default'"}));
  folder.write("tokenizer_config.json", R"({"chat_template": "fine"})");
  EXPECT_TRUE(refuses([&] { ChatTemplate::load(folder.path(), folder.path() / "absent.jinja"); },
                      {"absent.jinja"}));
  folder.write("chat_template.jinja", "\n{% import 'a' as b %}");
  EXPECT_TRUE(refuses(load, {"chat_template.jinja", "line 2", "'import'"}));
}

TEST(ChatTemplate, ThreadsShareOneTemplate) {
  const TemporaryFolder folder;
  folder.write("chat_template.jinja",
               "{% set ns = namespace(n=0) %}{% for i in range(count) %}{% set ns.n = ns.n + 1 %}"
               "{% endfor %}{{ 'n=' ~ ns.n }}");
  const auto chat = ChatTemplate::load(folder.path(), {});
  std::vector<std::jthread> threads;
  for (const int count : {20'000, 30'000, 40'000}) {
    threads.emplace_back([&chat, count] {
      const std::string own = format(R"("chat_template_kwargs": {{"count": {}}})", count);
      EXPECT_EQ(*chat->render(request_of(hello_and(own))), format("n={}", count));
    });
  }
}

}  // namespace
}  // namespace sapwood
