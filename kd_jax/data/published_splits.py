"""Published class splits for few-shot learning."""

from collections.abc import Callable

# Vinyals et al., 2016. The test split also takes the last four characters of Gurmukhi.
_VINYALS_VAL = ("Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)")
_VINYALS_TEST = (
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)", "Oriya"),
    *("Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
)
# Bertinetto et al., 2019.
_CIFAR_FS_VAL = (
    *("beaver", "beetle", "butterfly", "camel", "cattle", "crab", "crocodile", "flatfish", "lamp"),
    *("maple_tree", "motorcycle", "otter", "sea", "shark", "television", "tractor"),
)
_CIFAR_FS_TEST = (
    *("baby", "bed", "bicycle", "chimpanzee", "fox", "leopard", "man", "pickup_truck", "plain", "poppy"),
    *("rocket", "rose", "snail", "sweet_pepper", "table", "telephone", "wardrobe", "whale", "woman", "worm"),
)


def _get_vinyals_split(class_name: str) -> str:
    alphabet, _, character = class_name.partition("/")
    if not character:
        return ""
    if alphabet in _VINYALS_TEST or (alphabet == "Gurmukhi" and character > "character41"):
        return "test"
    return "val" if alphabet in _VINYALS_VAL else "train"


def _get_cifar_fs_split(class_name: str) -> str:
    return "test" if class_name in _CIFAR_FS_TEST else "val" if class_name in _CIFAR_FS_VAL else "train"


# Class name -> its split. "vinyals_train" then selects the classes for which "vinyals" gives "train".
PUBLISHED_SPLITS: dict[str, Callable[[str], str]] = {"vinyals": _get_vinyals_split, "cifar_fs": _get_cifar_fs_split}
