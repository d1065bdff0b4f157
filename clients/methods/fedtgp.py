"""FedTGP's client (Zhang et al. 2024, arXiv 2401.03230). It trains as FedProto's does.

prediction = argmin_c ‖z − P_c‖ over all classes, since the server has a prototype for each
"""

from torch import Tensor

from clients.context import Context
from clients.methods.fedproto import FedProtoClient


class FedTgpClient(FedProtoClient):
    replayable = uses_model_plainly = True

    def classes_to_predict(self, ctx: Context) -> Tensor:
        return ctx.extras["known"]
