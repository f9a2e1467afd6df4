"""SmolLM3, in which some layers have no RoPE. Earlier SmolLMs are Llamas."""
