"""Each of those objectives, by the name that the setting gives it."""

from longstraw.objectives.supervised.diffusion import Diffusion
from longstraw.objectives.supervised.mlm import Mlm
from longstraw.objectives.supervised.objective import Supervised
from longstraw.objectives.supervised.pretrain import Pretrain
from longstraw.objectives.supervised.sft import Sft

SUPERVISED: dict[str, type[Supervised]] = {"sft": Sft, "pretrain": Pretrain, "mlm": Mlm, "diffusion": Diffusion}
