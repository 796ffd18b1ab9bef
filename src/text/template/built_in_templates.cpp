#include "text/template/built_in_templates.h"

namespace sapwood {
namespace {

// A question or a round of tool results ends by opening the answer: with <think> if that answer
// reasons, and with </think> if not. Only the answers to the latest question keep their reasoning.
// The model was trained on the exact wording of the tools' preamble.
constexpr std::string_view kDeepSeekV32 = R"jinja(
{%- macro preamble() -%}
## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part
{{- " " }}of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists
{{- " " }}and objects should use JSON format. The "string" attribute should be set to "true" for
{{- " " }}string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider
{{- " " }}outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{% for tool in tools %}
{{ tool.function | tojson }}
{% endfor %}
</functions>
{% endmacro -%}

{%- macro invoke(function) -%}
{%- if function.arguments is not mapping -%}
  {{- raise_exception("the arguments of a call to " ~ function.name ~ " are no JSON object") -}}
{%- endif -%}
<｜DSML｜invoke name="{{ function.name }}">
{% for key, value in function.arguments | items %}
<｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">
{{- value if value is string else value | tojson }}</｜DSML｜parameter>
{% else %}

{% endfor %}
</｜DSML｜invoke>
{% endmacro -%}

{%- set thinks = thinking | default(enable_thinking | default(false)) -%}
{%- set chat = namespace(latest_question=-1) -%}
{%- for message in messages -%}
  {%- if message.role == "user" %}{% set chat.latest_question = loop.index0 %}{% endif -%}
{%- endfor -%}

<｜begin▁of▁sentence｜>
{%- if tools and messages[0].role != "system" %}{{ "\n\n" ~ preamble() }}{% endif -%}
{%- for message in messages -%}
  {%- set opens_answer = add_generation_prompt or not loop.last -%}
  {%- set opening = "<think>" if thinks and loop.index0 >= chat.latest_question else "</think>" -%}
  {%- if message.role == "system" -%}
    {{- message.content -}}
    {%- if tools and loop.first %}{{ "\n\n" ~ preamble() }}{% endif -%}
  {%- elif message.role == "user" -%}
    <｜User｜>{{ message.content -}}
    {%- if opens_answer %}<｜Assistant｜>{{ opening }}{% endif -%}
  {%- elif message.role == "assistant" -%}
    {%- if opening == "<think>" %}{{ message.reasoning_content }}</think>{% endif -%}
    {{- message.content -}}
    {%- if message.tool_calls -%}
      {{- "\n\n<｜DSML｜function_calls>\n" -}}
      {%- for call in message.tool_calls %}{{ invoke(call.function) }}{% endfor -%}
      </｜DSML｜function_calls>
    {%- endif -%}
    <｜end▁of▁sentence｜>
  {%- elif message.role == "tool" -%}
    {%- if loop.first or loop.previtem.role != "tool" -%}
      {%- if loop.first or not loop.previtem.tool_calls -%}
        {{- raise_exception("a tool's result must follow an assistant's tool calls") -}}
      {%- endif -%}
      {{- "\n\n<function_results>" -}}
    {%- endif -%}
    {{- "\n<result>" ~ message.content ~ "</result>" -}}
    {%- if loop.last or loop.nextitem.role != "tool" -%}
      {{- "\n</function_results>" -}}
      {%- if opens_answer %}{{ "\n\n" ~ opening }}{% endif -%}
    {%- endif -%}
  {%- else -%}
    {{- raise_exception("the role " ~ message.role ~ " is not supported") -}}
  {%- endif -%}
{%- endfor -%}
)jinja";

}  // namespace

std::optional<TemplateSource> find_built_in_template(std::string_view model_type) {
  if (model_type == "deepseek_v32") {
    return TemplateSource{"the built-in template for deepseek_v32", std::string(kDeepSeekV32)};
  }
  return std::nullopt;
}

}  // namespace sapwood
