"""Every use of Paddle's private names and of the call stack, for Paddle 2.6 and 3.

When a new Paddle breaks paddle_moe, look here first.
"""

import paddle

# A Paddle built from source has the version 0.0.0, so this asks for a function that is new in 3.0.
IS_PADDLE_2 = not hasattr(paddle.base.core, "_get_amp_attrs")
