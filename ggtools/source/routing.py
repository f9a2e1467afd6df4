"""Settings of experts behind a sigmoid router, which several lineages share."""

import re
from typing import Any, ClassVar

from ggtools.source.config import Config

_LAYER = re.compile(r"layers\.(\d{1,9})\.")


class RoutedConfig(Config):
    """After DeepseekV3TopkRouter in transformers' models/deepseek_v3."""

    defaults: ClassVar[dict[str, Any]] = Config.defaults | {
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }
    spellings: ClassVar[dict[str, str]] = {"num_local_experts": "n_routed_experts"}

    @property
    def expert_size(self) -> int:
        return self.count("moe_intermediate_size")

    @property
    def shared_expert_size(self) -> int:
        return self.expert_size * self.count("n_shared_experts")

    @property
    def leading_dense_layers(self) -> int:
        return min(self.count("first_k_dense_replace", least=0), self.num_layers)

    def has_experts(self, layer: int) -> bool:
        return layer >= self.leading_dense_layers

    @property
    def expert_groups(self) -> tuple[int, int]:
        """How many there are, and from how many a token chooses. To use all is to have one."""
        if self.word("scoring_func", "sigmoid") != "sigmoid":
            raise self.error("scoring_func", "but transformers always scores by the sigmoid")
        groups = self.count("n_group")
        used = self.count("topk_group")
        if used == groups:
            return 1, 1
        size, rest = divmod(self.num_experts, groups)
        if rest or size < 2:
            raise self.error("n_group", f"which does not make groups of {self.num_experts} experts")
        if used > groups or used * size < self.num_experts_used:
            raise self.error("topk_group", "which does not fit n_group and num_experts_per_tok")
        return groups, used

    def plain_name(self, bare: str) -> str | None:
        """Released models keep their draft layers after the last, where transformers skips them."""
        layer = _LAYER.match(bare)
        drafts = self.count("num_nextn_predict_layers", 1, least=0)
        is_draft = layer and 0 <= int(layer[1]) - self.num_layers < drafts
        return super().plain_name(f"mtp.{bare}" if is_draft else bare)
