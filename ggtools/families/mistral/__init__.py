"""Mistral, Mixtral, Ministral 3 and Mistral 3. llama.cpp runs the first two as Llama."""
