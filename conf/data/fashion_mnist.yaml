_target_: app.data.fashion_mnist.FashionMNIST # 70,000 images of [1, 28, 28]
root: ${paths.data}/fashion_mnist # the folder of the four IDX files; missing ones are downloaded
url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com # where from
val_fraction: 0.1 # the end of the training file that is held out for validation
pad: 2 # training images are padded by this much and cropped at random
flip: true # training images are mirrored at random
on_device: true # keep the images on the GPU, unless workers load them
