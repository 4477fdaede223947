"""What users would run instead of us. Their adapters are in peer_adapters/.

`paddle-moe bench` loads this file from a checkout, or from `--adapters FILE`. It skips a peer whose
package cannot be imported.
"""

from paddle_moe._bench.exchange import OPS as EXCHANGE_OPS
from paddle_moe._bench.peers import Peer
from paddle_moe._bench.row_ops import OPS as ROW_OPS

PEERS = [
    Peer("loop", "peer_adapters.paddle_loop:experts", ["experts"], on_gpu=False),
    Peer("torch", "peer_adapters.torch_ops:grouped_mm_pipeline", ["experts"]),
    Peer("vllm", "peer_adapters.vllm_triton:experts", ["experts"]),
    Peer("vllm", "peer_adapters.vllm_triton:fp8_experts", ["experts"], ["fp8"]),
    Peer("flashinfer", "peer_adapters.flashinfer_cute:experts", ["experts"]),
    Peer("deepgemm", "peer_adapters.deepgemm:experts", ["experts"], ["fp8"]),
    Peer("marlin", "peer_adapters.marlin:experts", ["experts"], ["int4"]),
    Peer("sonicmoe", "peer_adapters.sonic_moe:layer", ["layer"]),
    Peer("sonicmoe", "peer_adapters.sonic_moe:step", ["train"]),
    Peer("cublas", "peer_adapters.torch_ops:linear", ["router"]),
    Peer("torch", "peer_adapters.torch_ops:expert_choice_pipeline", ["expert-choice"]),
    Peer("copy", "peer_adapters.torch_ops:plain_copy", [*ROW_OPS, *EXCHANGE_OPS]),
]
