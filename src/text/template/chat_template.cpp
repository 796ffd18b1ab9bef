#include "text/template/chat_template.h"
