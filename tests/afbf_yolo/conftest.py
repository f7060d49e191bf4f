from tomatodet.stack import prepare

prepare()
