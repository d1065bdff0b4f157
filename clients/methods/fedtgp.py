"""FedTGP's client (Zhang et al. 2024, arXiv 2401.03230). It trains as FedProto's client does.

    prediction = argmin_c ‖z − P_c‖ over all classes

z are an example's features (the input of the last layer), and P_c is the server's prototype of
class c. FedProto's client chooses only among its own classes. This client chooses among all
classes, since the server has a prototype for each.
"""

from torch import Tensor

from clients.context import Context
from clients.methods.fedproto import FedProtoClient


class FedTgpClient(FedProtoClient):
    """The client of FedTGP, which trains as `FedProtoClient` does but may predict any class.

    It takes the arguments of `Client`.
    """

    replayable = uses_model_plainly = True

    def classes_to_predict(self, ctx: Context) -> Tensor:
        return ctx.extras["known"]
