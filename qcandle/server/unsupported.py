"""Fields of other servers that would change an answer, and that qcandle lacks.

Each has the values with which it does nothing, beside null. Only those are accepted.
"""

from typing import Any

Neutral = dict[str, tuple[Any, ...]]

_OF_OPENAI: Neutral = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "verbosity": ("medium",),
    "web_search_options": (),
}
# A sampler's other settings, such as dry_base or mirostat_tau, do nothing while it is off.
_OF_LLAMA_CPP: Neutral = {
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
    "image_data": ([],),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "preserved_tokens": ([],),
    "reasoning_budget": (-1,),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    "thinking_budget_tokens": (-1,),
    "top_n_sigma": (0, -1),
    "typ_p": (1,),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
_OF_VLLM: Neutral = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "documents": ([],),
    "echo": (False,),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "min_tokens": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "structural_tag": (),
    "thinking_token_budget": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
}
_OF_OTHERS: Neutral = {
    "ebnf": (),
    "enable_thinking": (),
    "no_repeat_ngram_size": (0,),
    "think": (),
    "thinking": (),
    "top_a": (0,),
}
# Only some routes have these.
_OF_OTHER_ROUTES: Neutral = {
    "instructions": ("",),
    "logprobs": (False,),
    "max_output_tokens": (),
    "n": (1,),
    "n_cmpl": (1,),
    "previous_response_id": (),
    "stop_sequences": ([],),
    "system": ("",),
    "tools": ([],),
    "top_logprobs": (0,),
}

IN_GENERATION = _OF_OPENAI | _OF_LLAMA_CPP | _OF_VLLM | _OF_OTHERS | _OF_OTHER_ROUTES
IN_RETRIEVAL: Neutral = {
    "add_special_tokens": (True,),
    "embd_normalize": (2,),
    "max_chunks_per_doc": (1,),
    "max_tokens_per_doc": (),
    "normalize": (True,),
    "rank_fields": ([], ["text"]),
    "truncate_prompt_tokens": (),
}
