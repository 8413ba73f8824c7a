"""The HTTP APIs of OpenAI, Anthropic and llama.cpp, over one model or several."""
