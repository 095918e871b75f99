"""Trains the data-free experiments' teachers into runs/teachers: those named as arguments, or all but wrn_40_2."""

import sys

from kd_jax import recipes

PRETRAINED_MODEL = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
FASHION_OVERRIDES = {"data.source": "data/fashion-mnist", "data.augment": "gentle"}
MNIST_OVERRIDES = {"data.source": "data/mnist", "data.augment": "gentle", "train.steps": 150}
CIFAR_OVERRIDES = {"data.source": "data/cifar100", "train.steps": 600}
PHOTO_OVERRIDES = CIFAR_OVERRIDES | {"train.steps": 200}
SCENES_OVERRIDES = {"data.source": "data/scenes/scenes.csv", "data.augment": "gentle", "train.steps": 1200}
CLOTHING_OVERRIDES = {"data.source": "data/clothing/tags.csv", "model": "small_16_stride_2", "train.steps": 500}
# Superclasses of CIFAR-100. Only the first three are used for tuning.
CLASSES_BY_SUPERCLASS = {
    "flowers": "orchid,poppy,rose,sunflower,tulip",
    "vehicles": "bicycle,bus,motorcycle,pickup_truck,train",
    "carnivores": "bear,leopard,lion,tiger,wolf",
    "fruit": "apple,mushroom,orange,pear,sweet_pepper",
    "furniture": "bed,chair,couch,table,wardrobe",
    "landscapes": "cloud,forest,mountain,plain,sea",
}
OVERRIDES_BY_TEACHER = {
    "fashion": FASHION_OVERRIDES | {"train.steps": 1500},
    "first_half": FASHION_OVERRIDES | {"data.classes": ":5", "train.steps": 600},
    "second_half": FASHION_OVERRIDES | {"data.classes": "5:", "train.steps": 600},
    "even_classes": FASHION_OVERRIDES | {"data.classes": "::2", "train.steps": 600},
    "odd_classes": FASHION_OVERRIDES | {"data.classes": "1::2", "train.steps": 600},
    "low_digits": MNIST_OVERRIDES | {"data.classes": ":6"},
    "high_digits": MNIST_OVERRIDES | {"data.classes": "4:"},
    **{f"photos_{index}": PHOTO_OVERRIDES | {"data.classes": f"{index}::24"} for index in (5, 13, 21)},
    **{
        superclass: CIFAR_OVERRIDES | {"data.classes": classes, "train.steps": 400}
        for superclass, classes in CLASSES_BY_SUPERCLASS.items()
    },
    # Of the ten-class teachers, only this one is used for tuning the distillation of one teacher.
    "cifar_0": CIFAR_OVERRIDES | {"data.classes": "::10", "train.steps": 1200},
    **{f"cifar_{index}": CIFAR_OVERRIDES | {"data.classes": f"{index}::10"} for index in (1, 4, 7)},
    "mobilenet": {
        "data.source": "data/cifar100",
        "data.classes": "1::10",
        "data.size": 64,
        "model": PRETRAINED_MODEL,
        "train.steps": 150,
    },
    "scenes_even": SCENES_OVERRIDES | {"data.classes": "::2"},
    "scenes_odd": SCENES_OVERRIDES | {"data.classes": "1::2"},
    "clothing_1": CLOTHING_OVERRIDES | {"data.classes": "bag,blouse,coat,dress,jeans,shirt,suit"},
    "clothing_2": CLOTHING_OVERRIDES | {"data.classes": "belt,pants,purse,skirt,stockings,sunglasses,t-shirt"},
}
# It needs a GPU, so it is trained only if it is named.
WRN_OVERRIDES = CIFAR_OVERRIDES | {
    "model": "wrn_40_2",
    "data.augment": "cifar",
    "train.steps": 6000,
    "train.batch_size": 512,
    "train.learning_rate": 0.01,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or OVERRIDES_BY_TEACHER:
        overrides = {"model": "small_16", "report": False} | (OVERRIDES_BY_TEACHER | {"wrn_40_2": WRN_OVERRIDES})[name]
        print(name, recipes.run("classifier", f"runs/teachers/{name}", overrides)["metrics"])
