"""What each device holds, under vLLM and under llama.cpp."""
